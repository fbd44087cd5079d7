import random
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import need_program

from runner.errors import Failed, Refused
from runner.stages.embed.header import encoding, megengine
from runner.stages.embed.header.encoding import content_of, find_declarations
from runner.stages.embed.header.megengine import Category
from runner.stages.embed.header.write import write_header
from runner.stages.embed.settings import EmbedSettings

FORMATS = ["string", "vector", "array", "incbin"]
AWKWARD = bytes(range(256)) + b'??/??=\\"\x001\n*/ /* };\r\n%s' + b"\xff" * 600
LAYOUT = b"layout_transform_profile:plat=cuda"


def embed(inputs, output, **settings):
    return write_header(EmbedSettings(inputs=[str(path) for path in inputs], output=str(output), **settings), output)


def arrays(header):
    text = header.read_bytes()
    return {one.name: content_of(text, one, header) for one in find_declarations(text, header)}


def test_the_reference_dumps(reference_data, tmp_path):
    folder, header = reference_data / "megengine", tmp_path / "out.h"
    unchanged = [*folder.glob("stripped/*.cache"), *folder.glob("fastrun/*.cache")]
    expected = {path: path for path in unchanged} | {
        path: path.with_suffix(".expected") for path in folder.glob("c*/*.cache")
    }
    assert len(expected) == 16
    for path, answer in expected.items():
        if answer.exists():
            embed([path], header, append=False)
            assert list(arrays(header).values()) == [answer.read_bytes()]
        else:
            with pytest.raises(Refused, match=f"{path.name}(, offset \\d+|.*disagree)"):
                embed([path], header)


def test_vector_is_byte_for_byte_what_the_old_script_appends(reference_data, shell):
    old = b"static const std::vector<uint8_t> old = {\n1};\n"
    header = shell.write("cache_data.h", old)
    embed([reference_data / "megengine/with_device"], header, format="vector")
    assert header.read_bytes() == old + (reference_data / "megengine/with_device/expected_vectors.txt").read_bytes()


CATEGORIES = st.lists(
    st.builds(
        Category,
        st.sampled_from([b"other", LAYOUT, LAYOUT + b";dev=A;cap=7.5", LAYOUT + b";dev=B (x);cap=10.0;runtime=12"]),
        st.lists(st.tuples(st.binary(max_size=1), st.binary(min_size=1, max_size=4)), max_size=4),
    ),
    max_size=4,
)


@given(CATEGORIES, st.data())
def test_dumps_round_trip_and_every_cut_is_refused(categories, data):
    dump = megengine.serialise(categories)
    assert megengine.parse(dump + b"xy", "") == (categories, 2)
    with pytest.raises(Refused, match="offset"):
        megengine.parse(dump[: data.draw(st.integers(0, len(dump) - 1))], "")


@given(CATEGORIES, st.sampled_from(["first", "last"]))
def test_stripping_loses_no_key_and_is_done_after_once(categories, pick):
    stripped = megengine.strip_devices(categories, pick, "")
    keys = {(name.partition(b";")[0], key) for name, entries in categories for key, _ in entries}
    assert sorted((name, key) for name, entries in stripped for key, _ in entries) == sorted(keys)
    assert megengine.strip_devices(stripped, "error", "") == stripped


def test_two_devices_that_disagree():
    both = [
        Category(LAYOUT + b";dev=%b;cap=8.0" % name, [(b"k", struct.pack("<f", cost))])
        for name, cost in ((b"A", 1), (b"B", 2))
    ]
    with pytest.raises(Refused, match=r"dev=A.*dev=B"):
        megengine.strip_devices(both, "error", "")
    for pick, chosen in (("first", both[0]), ("last", both[1])):
        assert megengine.strip_devices(both, pick, "") == [Category(LAYOUT, chosen.entries)]


@given(st.binary(max_size=900), st.sampled_from(FORMATS[:3]))
def test_encoders_round_trip_across_blocks(content, kind):
    whole = b"".join(encoding.declaration(encoding.Payload("a", content), kind))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "_BLOCK_BYTES", 200)
        assert b"".join(encoding.declaration(encoding.Payload("a", content), kind)) == whole
    (found,) = find_declarations(whole, None)
    assert content_of(whole, found, None) == content


def compiled_output(shell, kind, contents, compiler="g++"):
    """What a program of two source files prints: each array, once from each file."""
    inputs = [shell.write(f"inputs/{name}", content) for name, content in contents.items()]
    names = [item.name for item in embed(inputs, shell.folder / "my include/data.h", format=kind, raw=True).items]
    spelt = "{0}.data(), 1, {0}.size()" if kind in ("string", "vector") else "{0}, 1, {0}_size"
    writes = "".join(
        f"if ({spelt.format(name).rpartition(' ')[2]}) fwrite({spelt.format(name)}, stdout);\n" for name in names
    )
    opening = '#include "my include/data.h"\n#include "my include/data.h"\n#include <stdio.h>\nvoid other(void);\n'
    shell.write("main.c", f"{opening}int main(void) {{\n{writes}other();\n}}\n")
    shell.write("other.c", f"{opening}void other(void) {{\n{writes}}}\n")
    flags = ["-Wall", "-Wextra", "-Werror", "-std=c++11" if compiler == "g++" else "-std=c11"]
    subprocess.run([need_program(compiler), *flags, "main.c", "other.c"], cwd=shell.folder, check=True)
    return subprocess.run(["./a.out"], cwd=shell.folder, check=True, capture_output=True).stdout


@pytest.mark.parametrize(
    ("kind", "compiler"), [*((kind, "g++") for kind in FORMATS), ("array", "gcc"), ("incbin", "gcc")]
)
def test_each_format_compiles_and_gives_the_bytes_back(shell, kind, compiler):
    contents = {"1-st.cache": AWKWARD, "class.cache": b"", "模型.bin": b"x"}
    assert compiled_output(shell, kind, contents, compiler) == (AWKWARD + b"x") * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_on_a_large_file(shell, kind):
    # g++ needs three seconds for each MiB in a list of numbers.
    size_mib = 1 if kind in ("vector", "array") else 16
    content = random.Random(0).randbytes(size_mib * 2**20)
    assert compiled_output(shell, kind, {"big": content}) == content * 2


FORMATTED = """\
#ifndef DATA_H
#define DATA_H
// static const std::vector<uint8_t> a = {9};
static const std::vector<uint8_t> a =
        {1,  2,
         3};  // keep me
static const std::vector<uint8_t> b = {4};
static const std::vector<uint8_t> a = {5};
#endif
"""


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_appending_replaces_by_name_and_leaves_other_lines_alone(shell, line_break):
    header = shell.write("data.h", FORMATTED.replace("\n", line_break).encode())
    embed([shell.write("a", b"\7"), shell.write("c", b"\x08")], header, raw=True, format="vector")
    expected = FORMATTED.replace("=\n        {1,  2,\n         3}", "= {\n7}").replace("a = {5};", "c = {\n8};")
    expected = expected.replace("{4};\n", "{4};\n\n\n")
    assert header.read_bytes() == expected.replace("\n", line_break).encode()


def test_formats_can_be_changed_and_leave_no_data_file_behind(shell):
    source, header = shell.write("a", AWKWARD), shell.folder / "out/data.h"
    for kind in [*FORMATS, "string"]:
        embed([source], header, raw=True, format=kind)
        assert arrays(header) == {"a": AWKWARD}
    assert list(header.parent.iterdir()) == [header]


@pytest.mark.parametrize("kind", FORMATS)
def test_an_unchanged_header_is_not_touched_and_check_sees_a_change(shell, kind):
    source, header = shell.write("a", b"one"), shell.folder / "data.h"
    embed([source], header, raw=True, format=kind)
    stamp = header.stat().st_mtime_ns
    assert not embed([source], header, raw=True, format=kind).changed
    embed([source], header, raw=True, format=kind, check=True)
    source.write_bytes(b"two")
    with pytest.raises(Failed, match="out of date"):
        embed([source], header, raw=True, format=kind, check=True)
    assert header.stat().st_mtime_ns == stamp


@pytest.mark.parametrize(
    ("names", "message"), [(["a-b", "a.b"], "both be named a_b"), (["a", "a_size"], "the size of a")]
)
def test_a_clash_is_refused_before_anything_is_written(shell, names, message):
    with pytest.raises(Refused, match=message):
        embed([shell.write(name, b"x") for name in names], shell.folder / "data.h", raw=True, format="array")
    assert sorted(path.name for path in shell.folder.iterdir()) == names


def test_embedding_and_extracting_from_the_shell_without_torch(shell):
    dump = megengine.serialise([Category(LAYOUT + b";dev=T4;cap=7.5", [(b"k", b"cost")])])
    shell.write("dumps/net.cache", dump)
    shell.write("poison/torch.py", "raise SystemExit(99)")
    environment = {"PYTHONPATH": str(shell.folder / "poison")}
    header = shell.run("job=embed_cache", "embed.inputs=dumps/*.cache", env=environment).result["output"]
    shown = shell.run("job=inspect_cache", f"embed.inputs={header}", "embed.output=back", env=environment)
    assert "a dump of 1 entry" in shown.out
    assert (shell.folder / "back/net.cache").read_bytes() == megengine.serialise([Category(LAYOUT, [(b"k", b"cost")])])
    assert "dev=T4" in shell.run("job=inspect_cache", "embed.inputs=dumps").out
    assert "offset 0" in shell.refused("job=embed_cache", "embed.inputs=poison/torch.py")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"// fine\n/* open", "line 2: a comment is never closed"),
        (b"std::vector<uint8_t> a = {1, 2", "has no closing"),
        (b'std::vector<uint8_t> a = [] { "\\q" }();', "three octal digits"),
    ],
)
def test_a_damaged_header_is_refused(shell, text, message):
    with pytest.raises(Refused, match=message):
        arrays(shell.write("data.h", text))


def test_a_new_array_goes_under_no_condition_but_the_include_guard(shell):
    old = "#ifndef H\n#define H\n#if CUDA\nstd::vector<uint8_t> a = {1};\n#endif\n"
    header = shell.write("data.h", f"{old}#endif\n")
    embed([shell.write("b", b"\2")], header, raw=True, format="vector")
    assert header.read_text() == f"{old}\nstatic const std::vector<uint8_t> b = {{\n2}};\n#endif\n"


def test_a_check_is_done_again_when_the_header_changed_and_a_replay_sees_a_new_input(shell):
    shell.write("in [1]/a.bin", "a")
    words = ["job=embed_cache", "embed.inputs=in [1]/*.bin", "embed.raw=true", "embed.output=data.h"]
    first = shell.run(*words)
    shell.run(*words, "embed.check=true")
    shell.write("data.h", "")
    assert "out of date" in shell.run("resume", "latest", code=1).err
    shell.write("in [1]/b.bin", "b")
    assert "b.bin is new" in shell.run(f"job={first.directory}").err
