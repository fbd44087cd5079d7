"""Warming and `exec` on ROCm, under the stand-in for the GPU and MIOpen."""

import json
import shlex
import sys

import pytest
from support import ONE_SHAPE, PROGRAMS, ROCM, STAND_INS, network

from runner.stages.warm.miopen.fill import PIECE_PROBLEMS

SMALL_PROGRAM = """
    import sys, torch, nets
    module = nets.Small().eval().to("cuda")
    for side in sys.argv[1:]:
        module(torch.randn(1, 3, int(side), int(side), device="cuda"))
"""


class Gpu:
    """A shell whose programs all see the stand-in, and the stand-in's list of events."""

    def __init__(self, shell):
        self.shell, self.log = shell, shell.folder / "events.txt"
        shell.env.update(PYTHONPATH=f"{STAND_INS / 'rocm'}:{PROGRAMS}", STAND_IN_EVENTS=str(self.log))

    def events(self, kind):
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        return [line.split()[1] for line in lines if line.split()[0] == kind]

    def run_small(self, exec_words, *sides):
        self.log.unlink(missing_ok=True)
        return self.shell.run(*exec_words, sys.executable, self.shell.write("small.py", SMALL_PROGRAM), *sides)


@pytest.fixture
def gpu(shell):
    return Gpu(shell)


def exec_words(finished):
    (line,) = (line for line in finished.out.splitlines() if "runner exec" in line)
    return shlex.split(line)[3:-1]


@pytest.mark.slow
def test_rocm_fills_miopens_own_folders_and_skips_what_they_hold(shell, gpu):
    first = shell.run(*network("Small"), "device=rocm")
    result = first.result
    assert (result["mode"], result["persistent"]) == ("eager", True)
    assert result["conv_problems"] == result["conv_problems_cached"] == 8
    assert ".config/miopen:/root/.config/miopen" in first.out and ".cache/miopen:/root/.cache/miopen" in first.out

    times = {way["setting"]: way["first_call_s"] for way in result["alternatives"]}
    assert len(times) == 4 and max(times, key=times.get) == "as it is" and result["exec_route"] == "adapted"

    assert gpu.run_small(exec_words(first), 8, 11, 13).err == ""
    assert gpu.events("search") == gpu.events("compile") == []

    wider = shell.run(*network("Small"), "device=rocm", "shape_grid.max_side=24")
    assert sorted(row["outcome"] for row in wider.table("shapes.csv")) == ["cached"] * 4 + ["ok"] * 5

    counted = shell.run(*network("Small"), "device=rocm", "warm.mode=coverage", "shape_grid.max_side=32").result
    assert (counted["conv_problems"], counted["conv_problems_cached"]) == (32, 18)
    assert counted["exec_covered_pct"] == 100 * 9 / 16


@pytest.mark.slow
@pytest.mark.parametrize("release", ["new", "future"])
def test_newer_file_names_serve_warm_exec_and_another_machine(shell, gpu, release):
    shell.env["STAND_IN_MIOPEN"] = release
    warmed = shell.run(*network("Small", shape="[1, 3, 16, 16]")[:2], "device=rocm", "warm.cache_dir=cache")
    assert (warmed.result["conv_problems_cached"], warmed.result["coverage_pct"]) == (2, {"main": 100})
    assert not list(shell.folder.glob("cache/**/*.time"))

    # A size far from all warmed ones comes back, is searched once, and is warm in the next process.
    gpu.run_small(exec_words(warmed), 12, *[64] * 12)
    assert len(gpu.events("search")) == 2
    (stamp,) = shell.folder.glob("cache/**/*.time")
    stamp.write_text(str(2**62))
    gpu.run_small(exec_words(warmed), 64, 60)
    assert gpu.events("search") == gpu.events("compile") == gpu.events("reload") == []

    shell.run("job=bundle_cache", "embed.inputs=cache", "embed.output=bundle.tar.gz")
    restored = shell.run("job=restore_cache", "embed.inputs=bundle.tar.gz", "embed.force=true")
    gpu.run_small(exec_words(restored), 12, 64)
    assert gpu.events("search") == gpu.events("compile") == []

    other_release = "has no results for gfx1100_48 with MIOpen 3.5.0"
    shell.env["STAND_IN_MIOPEN"] = "old"
    assert other_release in gpu.run_small(exec_words(warmed), 8).err


@pytest.mark.slow
def test_exec_follows_the_route_that_the_closing_check_found_best(shell, gpu):
    # On this GPU, MIOpen's kernels are so slow that torch's own kernels win.
    shell.env.update(STAND_IN_WITHOUT_LIBRARY_S="0", STAND_IN_CALL_S="0.05")
    warmed = shell.run(*network("Small"), "device=rocm", "warm.cache_dir=cache")
    (route_file,) = shell.folder.glob("cache/miopen/db/*.exec.json")
    assert warmed.result["exec_route"] == json.loads(route_file.read_text())["route"] == "library_off"
    gpu.run_small(exec_words(warmed), 16, *[12] * 12)
    assert [key.split("-")[1] for key in gpu.events("call")] == ["16", "16"]

    route_file.write_text(route_file.read_text().replace("library_off", "fast_find"))
    gpu.run_small(exec_words(warmed), 12)
    assert len(gpu.events("compile")) == 2 and gpu.events("search") == []


@pytest.mark.slow
def test_a_large_plan_is_warmed_in_pieces_and_no_problem_is_searched_twice(shell, gpu):
    shell.env.update(STAND_IN_SEARCH_S="0", STAND_IN_WITHOUT_LIBRARY_S="0")
    left_by_a_killed_run = "3-1-1-1x1-2-1-1-9-0x0-1x1-1x1-0-NCHW-FP32-F"
    shell.write("cache/miopen/db/.piece.tmp/gfx1100_48.HIP.3_5_0_abc.ufdb.txt", f"{left_by_a_killed_run}=Solver\n")
    done = shell.run(*network("ManyLayers"), "device=rocm", "warm.cache_dir=cache", "shape_grid.max_side=96")
    planned = set((done.directory / "conv_problems.txt").read_text().split())
    assert done.result["conv_problems_cached"] == len(planned) == 144 * 59 + 1
    searched = [key for key in gpu.events("search") if key in planned]
    # The closing check repeats one shape with no cache.
    assert len(searched) == len(planned) + 60
    # The closing check's trials store into a copy of the whole file, but only after all warming.
    assert max(map(int, gpu.events("store_into_lines")[: len(planned)])) < PIECE_PROBLEMS + 60
    (find_db,) = shell.folder.glob("cache/**/*.ufdb.txt")
    assert {line.partition("=")[0] for line in find_db.read_text().split()} == planned | {left_by_a_killed_run}


@pytest.mark.slow
def test_exec_adapts_to_warmed_problems_that_came_with_miopen(shell, gpu):
    shipped = "3-16-16-3x3-4-16-16-1-1x1-1x1-1x1-0-NCHW-FP32-F"
    shell.env["MIOPEN_SYSTEM_DB_PATH"] = str(shell.write("db/gfx1100_42.HIP.fdb.txt", f"{shipped}=Solver\n").parent)
    warmed = shell.run(*network("Small"), "device=rocm")
    assert warmed.result["conv_problems_cached"] == 8 and warmed.result["exec_covered_pct"] == 100
    gpu.run_small(["exec", "--"], 14)
    assert shipped in gpu.events("call") and gpu.events("search") == gpu.events("compile") == []
    assert shell.run(*network("Small"), "warm.mode=coverage").result["exec_covered_pct"] == 100


@pytest.mark.slow
def test_rocm_fails_when_nothing_reaches_the_find_db(shell):
    done = shell.run(*ONE_SHAPE, *ROCM, "device.env.STAND_IN_FORGETS=1", "warm.cache_dir=cache", code=1)
    assert "2 of the 2 problems that ran are not in" in done.err
    assert not done.result["persistent"]


def test_rocm_refuses_a_setting_that_defeats_warming(shell):
    assert "writes no search results" in shell.refused(*network("Small"), *ROCM, env={"MIOPEN_FIND_MODE": "FAST"})


@pytest.mark.slow
def test_two_runs_on_one_cache_search_each_problem_once(shell):
    runs = [shell.start(*ONE_SHAPE, *ROCM, "warm.cache_dir=cache") for _ in range(2)]
    assert all("exec --cache-dir cache --" in shell.finish(process).out for process in runs)
    (find_db,) = shell.folder.glob("cache/miopen/db/*.ufdb.txt")
    assert len(find_db.read_text().splitlines()) == 2


@pytest.mark.slow
def test_rocm_remembers_a_network_that_leaves_no_line_in_the_find_db(shell):
    words = [word.replace("nets.Small", "torch.nn.PReLU") for word in (*ONE_SHAPE, *ROCM)]
    assert "has no convolution" in shell.run(*words).out
    assert shell.run(*words, "warm.check=true").result["shapes_cached"] == 1
