import types
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.backends.rocm import backend, find_db, problems
from runner.backends.rocm.find_db import MiopenTarget, adds_version_folder, parse_gpu_name, read_keys
from runner.backends.rocm.keys import ConvProblem


def test_every_shipped_key_is_written_back_unchanged(reference_data):
    paths = list((reference_data / "miopen").glob("*.fdb.txt"))
    keys = [line.partition("=")[0] for path in paths for line in path.read_text().splitlines()]
    assert len(keys) > 100 and set().union(*map(read_keys, paths)) == set(keys)
    assert [ConvProblem.parse(key).key() for key in keys] == keys


@given(st.data(), st.sampled_from([2, 3]), st.sampled_from("FBW"))
def test_keys_round_trip(data, dimensions, direction):
    number = st.integers(1, 5000)
    sizes = st.tuples(*[number] * dimensions)
    geometry = data.draw(st.tuples(number, sizes, sizes, number, sizes, number, sizes, sizes, sizes))
    problem = ConvProblem(*geometry, 0, "NHWC-NHWC-NHWC", "FP16", direction, data.draw(number))
    assert ConvProblem.parse(problem.key()) == problem


@pytest.mark.parametrize(
    ("target", "names"),
    [
        (MiopenTarget("gfx1030", 36, (3, 5, 0)), ["gfx1030_36"]),
        (MiopenTarget("gfx90a", 104, (3, 5, 0)), ["gfx90a68"]),
        (MiopenTarget("gfx90a", 104, (3, 5, 0), xnack=True), ["gfx90a68_xnack"]),
        (MiopenTarget("gfx1100", 48, (3, 6, 2)), ["gfx1100_48", "gfx110060"]),
        (MiopenTarget("gfx1151", 20, (3, 6, 2)), ["gfx1151_20", "gfx115128"]),
    ],
)
def test_gpu_names(target, names):
    assert target.gpu_names == names
    assert parse_gpu_name(f"{names[0]}.ukdb") == (target.arch, target.compute_units)


def test_a_find_db_is_found_by_any_known_name_but_only_for_its_own_version(shell):
    for name in ("gfx115128.HIP.3_6_20_aa.ufdb.txt", "gfx110060.HIP.3_6_2_aa.ufdb.txt"):
        shell.write(name, "")
    target = MiopenTarget("gfx1151", 20, (3, 6, 2))
    assert target.newest_find_db(shell.folder) is None
    own = shell.write("gfx115128.HIP.3_6_2_f0a5d266.ufdb.txt", "")
    assert target.newest_find_db(shell.folder) == own


def test_the_version_folder_starts_with_3_5_2():
    assert [adds_version_folder(name) for name in ("3.5.1.a", "3.5.2.a", "3.10.0", "db")] == [False, True, True, False]


def test_the_shipped_find_db_lies_beside_the_loaded_library_and_the_nearest_gpu_serves(shell, monkeypatch):
    monkeypatch.delenv(backend.SYSTEM_DB_VARIABLE, raising=False)
    prefix = shell.folder / "rocm sdk"
    memory_map = f"7f00-7f01 rw-p 00000000 00:00 0\n7f02-7f03 r-xp 00000000 08:01 42   {prefix}/lib/libMIOpen.so.1\n"
    for gpu in ("gfx90a68", "gfx90a6e", "gfx942130"):
        shell.write(f"rocm sdk/share/miopen/db/{gpu}.HIP.fdb.txt", "")
    places = backend.shipped_folders(Path("/torch"), memory_map)
    assert backend.shipped_find_db("gfx90a6c", places).name == "gfx90a6e.HIP.fdb.txt"
    assert backend.shipped_find_db("gfx90a68_xnack", places).name == "gfx90a68.HIP.fdb.txt"
    assert backend.shipped_find_db("gfx110060", places) is None


def test_variables_and_folders_that_defeat_warming():
    defeating = {
        "MIOPEN_FIND_MODE": "1",
        "MIOPEN_DISABLE_CACHE": "1",
        "MIOPEN_FIND_ENFORCE": "SEARCH",
        "MIOPEN_DEBUG_FORCE_IMMED_MODE_FALLBACK": "on",
        "MIOPEN_DEBUG_DISABLE_USER_DB": "true",
    }
    assert len(find_db.defeating_variables(defeating)) == len(defeating)
    harmless = {"MIOPEN_FIND_MODE": "HYBRID", "MIOPEN_DISABLE_CACHE": "0", "MIOPEN_FIND_ENFORCE": "none"}
    assert not find_db.defeating_variables(harmless)
    mounts = "/dev/sda / ext4 rw 0 0\nserver:/x /far\\040away nfs4 rw 0 0\nfs1 /scale gpfs rw 0 0\n"
    assert backend.network_file_system(Path("/far away/me"), mounts) == "nfs4"
    assert backend.network_file_system(Path("/near"), mounts) is None
    assert backend.network_file_system(Path("/scale/me"), mounts) is None


def other_torch(version, hip="6.4", benchmark=False, deterministic=False, immediate=False):
    """What another release of torch reports."""
    space = types.SimpleNamespace
    cudnn = space(enabled=True, benchmark=benchmark, deterministic=deterministic)
    return space(
        __version__=version,
        version=space(hip=hip),
        backends=space(cudnn=cudnn, miopen=space(immediate=immediate)),
        are_deterministic_algorithms_enabled=lambda: False,
    )


@pytest.mark.parametrize(
    ("version", "flags", "cause"),
    [
        ("2.6.0+rocm6.2.4", {"benchmark": True}, None),
        ("2.6.0+rocm6.2.4", {}, "benchmark is off"),
        ("2.7.1", {"benchmark": True}, "searches again"),
        ("2.8.0", {"deterministic": True}, "deterministic"),
        ("2.10.0", {"deterministic": True}, None),
        ("2.10.0a0+git1", {"immediate": True}, "immediate"),
    ],
)
def test_torchs_flags_are_judged_by_its_version(version, flags, cause):
    found = find_db.defeating_flags(other_torch(version, **flags))
    assert [cause in sentence for sentence in found] == ([True] if cause else [])


def test_channels_last_is_on_by_default_only_in_torch_2_9_and_2_10_with_rocm_7(monkeypatch):
    monkeypatch.delenv(problems.NHWC_VARIABLE, raising=False)
    releases = [("2.9.1", "7.0.2"), ("2.10.0", "7.1"), ("2.9.1", "6.4"), ("2.11.0", "7.2"), ("2.10.0", None)]
    assert [problems.keeps_channels_last(other_torch(*pair)) for pair in releases] == [True, True, False, False, False]
    monkeypatch.setenv(problems.NHWC_VARIABLE, "0")
    assert not problems.keeps_channels_last(other_torch("2.9.1", "7.0"))
