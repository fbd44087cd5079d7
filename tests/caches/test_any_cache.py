"""The libraries that need a GPU cannot run here. These programs write files where such a library would."""

import json
import os
import tarfile
import time
from pathlib import Path

import pytest
from support import wait_until

from runner.backends import cache_folder

FILLS = """
    import os, pathlib, sys

    kernel = pathlib.Path(os.environ[sys.argv[1]], sys.argv[2])
    if not kernel.exists():
        kernel.parent.mkdir(parents=True, exist_ok=True)
        kernel.write_text("code")
"""
HASH = "c" + "a2" * 25 + "b"
MONTHS_AGO = time.time() - 90 * 86_400


def test_a_cache_that_a_job_names_is_warmed_shipped_and_counted(program):
    program.write("main.py", FILLS)
    warmed = program.warm("+warm.caches.mine=MY_CACHE", "--", "MY_CACHE", "first.bin")
    assert [(name, cache["files"]) for name, cache in warmed.result["caches"].items()] == [("mine", 1)]
    assert warmed.result["speedup"] == 1 and "files added" in warmed.out
    assert program.warm("--", "MY_CACHE", "first.bin").result["caches"]["mine"]["files"] == 0
    program.ship()
    assert program.run("mine", "MY_CACHE", "first.bin")[1]["misses"] == 0
    assert [miss["name"] for miss in program.run("mine", "MY_CACHE", "second.bin")[1]["missed"]] == ["second.bin"]


@pytest.mark.parametrize(
    "setting, cause",
    [("numba=X", "name 'numba'"), ("a=not-a-name", "environment variable"), ("a=NUMBA_CACHE_DIR", "has already")],
)
def test_a_bad_cache_is_refused(shell, setting, cause):
    assert cause in shell.refused("job=warm_program", "warm.script=true", f"+warm.caches.{setting}")


@pytest.mark.parametrize(
    "cache, variable, file",
    [
        ("vllm", "VLLM_CACHE_ROOT", "torch_compile_cache/0123456789/rank_0_0/backbone/vllm_compile_cache.py"),
        ("sglang", "SGLANG_CACHE_DIR", "deep_gemm/cache/kernel.gemm.1/kernel.cubin"),
        ("flashinfer", "FLASHINFER_WORKSPACE_BASE", ".cache/flashinfer/0.6/90a/cached_ops/norm/norm.so"),
        ("deep_gemm", "DG_JIT_CACHE_DIR", "cache/kernel.gemm.1/kernel.cubin"),
        ("aiter", "AITER_JIT_DIR", "0.1/module_norm.so"),
        ("cuda_jit", "CUDA_CACHE_PATH", "3/f/a81c"),
    ],
)
def test_a_new_kernel_is_a_miss_once(program, cache, variable, file):
    program.write("main.py", FILLS)
    assert [program.run(cache, variable, file)[1]["misses"] for _ in range(2)] == [1, 0]
    assert program.shell.run("exec", "--cache-dir", "cache", "--", "true").err == ""


def test_a_kernel_that_is_built_again_under_its_name_is_a_miss(program):
    main = """
        import os, pathlib

        kernel = pathlib.Path(os.environ["FLASHINFER_WORKSPACE_BASE"], ".cache/flashinfer/1/90a/cached_ops/a/a.so")
        # As for ninja, a command with other paths is another command.
        log = kernel.with_name(".ninja_log")
        if not log.exists() or log.read_text() != str(kernel):
            kernel.parent.mkdir(parents=True, exist_ok=True)
            kernel.write_text("code")
            log.write_text(str(kernel))
    """
    program.write("main.py", main)
    assert [program.run("flashinfer")[1]["misses"] for _ in range(2)] == [1, 0]
    (program.shell.folder / "cache").rename(program.shell.folder / "moved")
    program.cache = "moved"
    assert "built again" in program.warm("warm.check=true", code=1).err
    assert [program.run("flashinfer")[1]["misses"] for _ in range(2)] == [1, 0]


def test_sglangs_own_kernels_are_in_its_cache(program):
    program.write("main.py", FILLS)
    kernel = f"sm90a/norm/build-{'a' * 16}/deps-{'b' * 16}/norm.so"
    missed = program.run("sglang", "SGLANG_JIT_CACHE_DIR", kernel)[1]["missed"]
    assert [miss["name"] for miss in missed] == [f"jit/{kernel}"]
    program.shell.run("cache", "clean", "--cache-dir", "cache", "--older-than", "0")
    assert not left(program.shell)
    program.shell.env["SGLANG_JIT_CACHE_DIR"] = str(program.shell.folder / "mine")
    program.run("sglang", "SGLANG_JIT_CACHE_DIR", kernel)
    assert (program.shell.folder / "mine" / kernel).exists()


def test_a_bundle_holds_no_verdict_on_a_host_and_no_weights(shell):
    kernels = ["sglang/jit/sm90a/ple/ple.so", "vllm/torch_compile_cache/a/model", "aiter/1/templates/build/a/lib.so"]
    others = [f"{library}/gpu_p2p_access_cache_for_0,1.json" for library in ("sglang", "vllm")]
    others += [f"sglang/{folder}/a/b.bin" for folder in ("paged_experts", "ple", "model_streamer", "jit/.staging-1")]
    others += ["sglang/diffusion/host_spill/a", "vllm/assets/model_streamer/a", "aiter/1/templates/build/a/include/a.h"]
    fill(shell, kernels + others, time.time())
    cache_folder.write_stamp(shell.folder / "cache", {"backend": "cuda"})
    shell.run("job=bundle_cache", "embed.inputs=cache", "embed.output=bundle.tar.gz")
    with tarfile.open(shell.folder / "bundle.tar.gz") as bundle:
        names = " ".join(bundle.getnames())
    assert [name for name in kernels + others if name in names] == kernels


def test_a_triton_that_lists_a_kernels_files_by_name_gets_its_hit(program):
    manager = """
        class FileCacheManager:
            def __init__(self, cache_dir): self.cache_dir = cache_dir
            def put(self): pass
            def put_group(self): pass
    """
    program.write("triton/runtime/cache.py", manager)
    program.write("triton/__init__.py", "")
    main = """
        import os
        from triton.runtime.cache import FileCacheManager
        print(FileCacheManager(os.environ["TRITON_CACHE_DIR"] + "/key").get_group("k.json")["k.cubin"])
    """
    program.write("main.py", main)
    program.shell.write("cache/triton/key/__grp__k.json", json.dumps({"child_paths": ["k.cubin"]}))
    kernel = program.shell.write("cache/triton/key/k.cubin", "")
    output, report = program.run("triton")
    assert (output, report["hits"]) == (str(kernel), 1)


def test_tunable_op_is_tuned_only_on_request(program):
    main = """
        import os
        file = os.environ.get("PYTORCH_TUNABLEOP_FILENAME", "").replace(".csv", "0.csv")
        if file and os.environ.get("PYTORCH_TUNABLEOP_TUNING") != "0":
            open(file, "w").write("Validator,PT_VERSION,2.13\\nGemmTunableOp_float_NT,nt_8_8_8,Default,0.1\\n")
        print(os.environ.get("PYTORCH_TUNABLEOP_ENABLED"), os.environ.get("PYTORCH_TUNABLEOP_TUNING"))
    """
    program.write("main.py", main)
    assert program.run("tunableop")[0] == "None None"
    program.shell.env["PYTORCH_TUNABLEOP_ENABLED"] = "1"
    assert [miss["name"] for miss in program.run("tunableop")[1]["missed"]] == ["GemmTunableOp_float_NT nt_8_8_8"]
    del program.shell.env["PYTORCH_TUNABLEOP_ENABLED"]
    assert program.run("tunableop")[0] == "1 0"


def test_each_version_of_aiter_has_its_own_modules_and_no_dead_lock(program):
    program.write("aiter/jit/__init__.py", "")
    program.write("aiter/__init__.py", "")
    program.write("aiter-1.dist-info/top_level.txt", "aiter")
    program.write("aiter-1.dist-info/METADATA", "Name: aiter\nVersion: 0.7")
    program.write("main.py", "import aiter.jit, os; print(os.environ['AITER_JIT_DIR'])")
    lock = program.shell.write("cache/aiter/0.7/build/lock_module_norm", "")
    assert program.run("aiter")[0].endswith("cache/aiter/0.7") and not lock.exists()
    # Its templates have a cache of their own.
    program.write("main.py", f"    import aiter.jit{FILLS}")
    lock = program.shell.write("cache/aiter/0.7/templates/build/pa_1/lock", "")
    missed = program.run("aiter", "AITER_ROOT_DIR", "build/pa_1/lib.so")[1]["missed"]
    assert [miss["name"] for miss in missed] == ["0.7/templates/build/pa_1/lib.so"] and not lock.exists()


def test_a_users_variable_is_respected(program):
    program.write("main.py", FILLS)
    program.shell.env["VLLM_CACHE_ROOT"] = mine = str(program.shell.folder / "mine")
    warmed = program.warm("--", "VLLM_CACHE_ROOT", "kernel.so")
    assert warmed.result["caches"]["vllm"]["folder"] == mine and "VLLM_CACHE_ROOT is set" in warmed.out
    assert not (program.shell.folder / "cache/vllm").exists()
    program.shell.write("cache/vllm/other.so", "")
    done = program.shell.run("exec", "--cache-dir", "cache", "--", "printenv", "VLLM_CACHE_ROOT")
    assert done.out.strip() == mine and "hides the warmed" in done.err


def fill(shell, files, used_at):
    for name in files:
        os.utime(shell.write(f"cache/{name}", "x" * 1000), (used_at, used_at))


def left(shell):
    cache = shell.folder / "cache"
    return {str(path.relative_to(cache)) for path in cache.rglob("*") if path.is_file() and path.name[0] != "."}


def test_clean_removes_stale_entries_and_nothing_else(shell):
    stale = [f"inductor/a2/{HASH}.main.so", f"triton/{'A2' * 26}/k.cubin", "numba/m.f-2.py311.1.nbc", "packages/a/code"]
    stale += ["cpp_extension/twice/twice.so", f"inductor/fxgraph/a2/{HASH}/x"]
    others = ["notes.txt", "inductor/notes.txt", "triton/python/setup.py", "packages/a/mine", "packages/web/index.js"]
    others += ["cpp_extension/twice/notes.txt", "miopen/db/gfx.ufdb.txt", f"data/{HASH}.bin", "../outside/kernel.so"]
    others += [f"triton/.git/objects/ab/{'c3' * 19}", "cpp_extension/src/main.cpp"]
    shell.write("cache/cpp_extension/twice/.build.lock", "")
    # One file of this entry is in use.
    used = [f"inductor/b2/{HASH}.main.cpp", f"inductor/b2/{HASH}.main.so"]
    fill(shell, [*stale, *others, *used], MONTHS_AGO)
    fill(shell, used[1:], time.time())
    manifest = shell.write("cache/packages/a/manifest.json", json.dumps({"checksums": {"code": ""}}))
    os.utime(manifest, (MONTHS_AGO, MONTHS_AGO))
    (shell.folder / "cache/triton" / ("B3" * 26)).symlink_to(shell.folder / "outside")
    listed = shell.run("cache", "list", "--cache-dir", "cache").out
    assert time.strftime("%Y-%m-%d", time.localtime(MONTHS_AGO)) in listed and "4.9 KiB" in listed
    before = left(shell)
    assert "Would remove 7 files" in shell.run("cache", "clean", "--cache-dir", "cache", "--dry-run").out
    assert left(shell) == before
    shell.run("cache", "clean", "--cache-dir", "cache")
    assert before - left(shell) == {*stale, "packages/a/manifest.json"}
    assert "above --max-size" in shell.run("cache", "clean", "--cache-dir", "cache", "--max-size", "0").err
    assert left(shell) == set(others) - {"../outside/kernel.so"} and (shell.folder / "outside/kernel.so").exists()


def test_beyond_a_size_the_least_recently_used_go_first(shell):
    for days, letter in enumerate("abc"):
        fill(shell, [f"deep_gemm/cache/kernel.gemm.{letter * 32}/kernel.cubin"], time.time() - days * 86_400)
    shell.run("cache", "clean", "--cache-dir", "cache", "--max-size", "2kB")
    assert sorted(name.split(".")[2][0] for name in left(shell)) == ["a", "b"]
    assert "is no size" in shell.refused("cache", "clean", "--max-size", "much")
    assert "is not a folder" in shell.refused("cache", "list", "--cache-dir", "typo")


def test_a_cache_in_use_is_not_cleaned(shell):
    fill(shell, [f"inductor/a2/{HASH}.main.so"], MONTHS_AGO)
    running = shell.start("exec", "--cache-dir", "cache", "--", "sh", "-c", "touch started; exec sleep 600")
    try:
        wait_until((shell.folder / "started").exists)
        assert "is in use" in shell.run("cache", "clean", "--cache-dir", "cache", "--older-than", "0", code=1).err
        assert left(shell)
    finally:
        running.kill()
    running.communicate()
    shell.run("cache", "clean", "--cache-dir", "cache", "--older-than", "0")
    assert not left(shell)


def test_a_copy_of_a_read_only_cache_is_removed_once_it_is_outdated_and_unused(shell):
    cache = shell.folder / "cache"
    (shell.folder / "tmp").mkdir()
    shell.env["TMPDIR"] = str(shell.folder / "tmp")
    shell.obey_permissions()

    def publish(kernel):
        (cache / "vllm").mkdir(parents=True, exist_ok=True)
        (cache / "vllm").chmod(0o755)
        (cache / "vllm" / kernel).touch()
        (cache / "vllm").chmod(0o555)

    def use():
        return Path(shell.run("exec", "--cache-dir", cache, "--", "printenv", "VLLM_CACHE_ROOT").out.strip())

    publish("first.so")
    first = use()
    assert use() == first
    running = shell.start("exec", "--cache-dir", cache, "--", "sh", "-c", "touch started; exec sleep 600")
    try:
        wait_until((shell.folder / "started").exists)
        publish("second.so")
        second = use()
        assert (first / "first.so").exists() and (second / "second.so").exists()
    finally:
        running.kill()
    running.communicate()
    assert list(use().parent.iterdir()) == [second]
    clean = ["cache", "clean", "--cache-dir", cache]
    shell.run(*clean)
    os.utime(second, (MONTHS_AGO, MONTHS_AGO))
    assert "Would remove the temporary copy of 1" in shell.run(*clean, "--dry-run").out and second.exists()
    shell.run(*clean)
    assert list(second.parent.iterdir()) == []
