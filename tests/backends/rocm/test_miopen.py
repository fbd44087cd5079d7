from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.backends.rocm.keys import ConvProblem
from runner.caches import miopen


def test_every_shipped_key_is_written_back_unchanged(reference_data):
    paths = list((reference_data / "miopen").glob("*.fdb.txt"))
    keys = [line.partition("=")[0] for path in paths for line in path.read_text().splitlines()]
    assert len(keys) > 100 and miopen.keys_in(paths) == set(keys)
    assert [ConvProblem.parse(key).key() for key in keys] == keys


@given(st.data(), st.sampled_from([2, 3]), st.sampled_from("FBW"))
def test_keys_round_trip(data, dimensions, direction):
    number = st.integers(1, 5000)
    sizes = st.tuples(*[number] * dimensions)
    geometry = data.draw(st.tuples(number, sizes, sizes, number, sizes, number, sizes, sizes, sizes))
    problem = ConvProblem(*geometry, 0, "NHWC-NHWC-NHWC", "FP16", direction, data.draw(number))
    assert ConvProblem.parse(problem.key()) == problem


@pytest.mark.parametrize(("arch", "units", "name"), [("gfx1030", 36, "gfx1030_36"), ("gfx90a", 104, "gfx90a68")])
def test_gpu_names(arch, units, name):
    assert miopen.MiopenTarget(arch, units, (3, 5, 0)).gpu == name


def test_settings_and_folders_that_defeat_warming():
    assert len(miopen.defeating_variables({"MIOPEN_FIND_MODE": "1", "MIOPEN_DISABLE_CACHE": "1"})) == 2
    assert not miopen.defeating_variables({"MIOPEN_FIND_MODE": "HYBRID", "MIOPEN_DISABLE_CACHE": "0"})
    mounts = "/dev/sda / ext4 rw 0 0\nserver:/x /far\\040away nfs4 rw 0 0\n"
    assert miopen.network_file_system(Path("/far away/me"), mounts) == "nfs4"
    assert miopen.network_file_system(Path("/near"), mounts) is None
