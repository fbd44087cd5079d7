import functools
import sys

import pytest
from support import PROGRAMS, STAND_INS, network

pytestmark = pytest.mark.xdist_group("forecast")
COVERAGE = ["warm.mode=coverage", "device=rocm"]


def test_the_share_of_calls_and_their_padding(shell):
    planned = shell.run(*network("Small"), *COVERAGE)
    assert (planned.result["exec_covered_pct"], planned.result["exec_padding_pct"]) == (0, 0)
    # Warmed, padded to 16x16, split in two, and too large.
    shell.write("shapes.csv", "batch,height,width,count\n1,8,8,4\n1,12,16,2\n2,8,8,1\n1,40,40,3\n")
    find_db = planned.directory / "conv_problems.txt"
    done = shell.run(*network("Small")[:2], *COVERAGE, "shape_grid.file=shapes.csv", f"warm.cache_dir={find_db}")
    assert (done.result["calls_covered_pct"], done.result["exec_covered_pct"]) == (40, 70)
    assert done.result["exec_padding_pct"] == pytest.approx(100 * 2 * 4 * 16 / (4 * 64 + 2 * 12 * 16 + 2 * 64))
    summary = done.out[done.out.index("\n\n") :].split()
    assert " ".join(summary).startswith("Under exec, 70% of the recorded calls") and "--find-db" in summary


@pytest.mark.slow
def test_a_plan_that_would_slow_miopen_down_is_warned_about(shell):
    done = shell.run(*network("ManyLayers"), *COVERAGE, "shape_grid.max_side=344")
    assert "makes the find-db 109,092 lines long" in done.out


@pytest.fixture(scope="module")
def plan_find_db(module_shell):
    """Gives a shell the find-db that warming a grid leaves under the stand-in."""

    @functools.cache
    def lines(grid):
        planned = module_shell.run("job=warm_mineru", f"shape_grid={grid}", *COVERAGE)
        return "".join(f"{key}=Solver\n" for key in (planned.directory / "conv_problems.txt").read_text().split())

    return lambda shell, grid: shell.write("cache/miopen/db/gfx1100_48.HIP.3_5_0_abc.ufdb.txt", lines(grid))


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["mineru", "mineru_ladder"])
def test_all_of_real_minerus_calls_are_covered(shell, reference_data, plan_find_db, grid):
    plan_find_db(shell, grid)
    shapes = f"shape_grid.file={reference_data / 'mineru/real_shapes.csv'}"
    result = shell.run("job=warm_mineru", *COVERAGE, "warm.cache_dir=cache", shapes).result
    assert result["exec_covered_pct"] == 100 and 0 < result["exec_padding_pct"] <= 5
    assert result["calls_covered_pct"] < 50


@pytest.mark.slow
def test_replaying_real_minerus_calls_starts_no_search_under_exec_and_many_without(shell, reference_data, plan_find_db):
    plan_find_db(shell, "mineru")
    events = shell.folder / "events.txt"
    shell.env.update(PYTHONPATH=f"{STAND_INS / 'rocm'}:{PROGRAMS}", STAND_IN_EVENTS=str(events))
    shell.env.update(STAND_IN_SEARCH_S="0", STAND_IN_WITHOUT_LIBRARY_S="0", STAND_IN_SKIPS_ARITHMETIC="1")
    replay = [sys.executable, PROGRAMS / "replay_mineru.py", reference_data / "mineru/real_shapes.csv"]
    assert "accel-runner" not in shell.run("exec", "--cache-dir", "cache", "--", *replay).err
    assert events.read_text().count("search ") == 0 and not list(shell.folder.glob("cache/**/exec-misses.txt"))
    # The same cache and a tenth of the calls, but the program does not get the adapter.
    replay[-1] = shell.write("some.csv", "\n".join(replay[-1].read_text().splitlines()[::10]))
    shell.run("exec", "--cache-dir", "cache", "--", "env", "-u", "ACCEL_RUNNER_EXEC", *replay)
    assert events.read_text().count("search ") > 200
