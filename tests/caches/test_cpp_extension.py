import shutil
import subprocess

import psutil
import pytest
from support import wait_until

pytestmark = pytest.mark.slow
MAIN = """
    import ctypes, pathlib, sys
    from torch.utils.cpp_extension import load

    here = pathlib.Path(__file__).resolve().parent
    options = {"extra_include_paths": [str(here / "first"), str(here / "include")], "is_python_module": False}
    options["extra_cflags"] = [f"-isystem '{here}/vendor'", *sys.argv[1:]]
    options["extra_ldflags"] = [f"'-L{here}/lib'", "-l:libmore.a"]
    print(ctypes.CDLL(load("answer", [str(here / "src/answer.cpp")], **options)).answer())
"""
SOURCE = """
    #include "../near.h"
    #include "tens.h"
    #include <vendor.h>
    #if __has_include("local.h")
    #include "local.h"
    #endif
    extern "C" int more();
    extern "C" int answer() { return 1 + TENS + NEAR + VENDOR + more(); }
"""


def write_archive(program, value):
    source = program.write("lib/more.c", f"int more() {{ return {value}; }}")
    subprocess.run("gcc -fPIC -c more.c && ar rcD libmore.a more.o", shell=True, cwd=source.parent, check=True)


@pytest.fixture
def extension(program):
    program.use("ninja")
    program.write("main.py", MAIN)
    program.write("src/answer.cpp", SOURCE)
    program.write("include/tens.h", "#define TENS 10\n")
    program.write("near.h", "#define NEAR 100\n")
    program.write("vendor/vendor.h", "#define VENDOR 1000\n")
    write_archive(program, 10000)
    return program


def test_it_moves_and_each_change_is_built_again(extension):
    warmed = extension.warm().result["caches"]
    assert list(warmed) == ["cpp_extension"] and warmed["cpp_extension"]["files"] > 0
    extension.ship()
    assert extension.bundled_files_with(extension.shell.folder.name) == []
    with_ninja, extension.shell.env["PATH"] = extension.shell.env["PATH"], "/usr/bin:/bin"
    output, report = extension.run("cpp_extension")
    assert (output, report["hits"], report["misses"]) == ("11111", 1, 0)
    extension.shell.env["PATH"] = with_ninja
    changes = [
        (lambda: extension.edit("src/answer.cpp", "1 +", "2 +"), "11112", "answer.cpp has changed"),
        (lambda: extension.edit("include/tens.h", "10", "20"), "11122", "tens.h has changed"),
        (lambda: extension.write("first/tens.h", "#define TENS 30\n"), "11132", "tens.h has changed"),
        (lambda: extension.edit("near.h", "100", "200"), "11232", "near.h has changed"),
        (lambda: extension.edit("vendor/vendor.h", "1000", "2000"), "12232", ".h has changed"),
        (lambda: write_archive(extension, 20000), "22232", "a flag or a linked file has changed"),
        (lambda: extension.write("src/local.h", "#undef NEAR\n#define NEAR 300\n"), "22332", ".h has changed"),
    ]
    for change, expected, cause in changes:
        change()
        output, report = extension.run("cpp_extension")
        assert (output, report["misses"]) == (expected, 1) and cause in report["missed"][0]["cause"]


def test_a_folder_that_torch_has_filled_is_used_unless_it_is_stale(extension):
    assert extension.plain().strip() == "11111"
    own = "home/.cache/torch_extensions"
    extension.edit("include/tens.h", "10", "20")
    assert "its sources have changed" in extension.shell.refused("job=bundle_cache", f"embed.inputs={own}")
    shutil.rmtree(extension.shell.folder / own)
    older = extension.write("older/tens.h", "#define TENS 90\n").parent
    extension.plain()
    older.with_name("include").rename(older.with_name("aside"))
    older.rename(older.with_name("include"))
    assert "its sources have changed" in extension.shell.refused("job=bundle_cache", f"embed.inputs={own}")
    shutil.rmtree(extension.shell.folder / own)
    extension.edit("include/tens.h", "90", "20")
    extension.plain()
    extension.ship(own)
    output, report = extension.run("cpp_extension")
    assert (output, report["misses"]) == ("11121", 0)
    extension.edit("vendor/vendor.h", "1000", "2000")
    assert extension.run("cpp_extension")[0] == "12121"


def test_a_replaced_folder_that_the_time_stamps_hide_is_built_again_for_a_bundle(extension):
    own = "home/.cache/torch_extensions"
    outside = extension.shell.write("alice/private/far.h", "#define FAR 0\n")
    extension.edit("near.h", "#define", f'#include "{outside}"\n#define')
    older = extension.write("older/tens.h", "#define TENS 90\n").parent
    extension.plain()
    older.with_name("include").rename(older.with_name("aside"))
    older.rename(older.with_name("include"))
    extension.write("include/notes.txt", "")
    extension.ship(own)
    assert extension.bundled_files_with("alice") == []
    output, report = extension.run("cpp_extension")
    assert (output, report["hits"], report["misses"]) == ("11191", 1, 0)
    outside.write_text("#error edited\n")
    assert "#error edited" in extension.start().communicate()[1]


def test_after_a_killed_build_eight_processes_build_once(program):
    program.use("ninja")
    main = """
        import ctypes
        from torch.utils.cpp_extension import load_inline

        source = 'extern "C" int seven() { return 7; }'
        print(ctypes.CDLL(load_inline("seven", source, is_python_module=False, no_implicit_headers=True)).seven())
    """
    program.write("main.py", main)
    waits = program.shell.write(
        "c++", '#!/bin/sh\ncase "$*" in *main.cpp*) touch ~/building; sleep 600;; esac; g++ "$@"'
    )
    waits.chmod(0o755)
    (program.shell.folder / "home").mkdir()
    program.shell.env["CXX"] = str(waits)
    killed = program.start()
    wait_until((program.shell.folder / "home/building").exists)
    python, *compilers = psutil.Process(killed.pid).children(recursive=True)
    python.kill()
    assert killed.wait() == -9
    del program.shell.env["CXX"]
    # What torch's own lock leaves.
    program.shell.write("cache/cpp_extension/seven/lock", "")
    try:
        processes = [program.start(f"{number}.json") for number in range(8)]
        assert [program.shell.finish(process, timeout=200).out for process in processes] == ["7\n"] * 8
    finally:
        for process in compilers:
            process.kill()
    assert sum(program.report("cpp_extension", f"{number}.json")["misses"] for number in range(8)) == 1
