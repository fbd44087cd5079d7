"""What `warm_program` keeps under its default settings. The program's clock gives the timings: eager takes 10 ms."""

import json
import sys

import pytest
from support import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("choosing")]
SCRIPT = PROGRAMS / "given_timings.py"
JOB = ["job=warm_program", f"warm.script={SCRIPT}", "warm.cache_dir=cache"]
TIMINGS = {"onnxruntime": {"small": 4, "large": 12}, "openvino": {"small": 2, "large": 12}}


def warm(shell, timings, *rows):
    return shell.run(*JOB, "--", *rows, env={"TIMINGS": json.dumps(timings)})


def report_of(shell, *rows):
    """The program makes ten calls for each number of rows. They are counted from when a package is loaded."""
    for path in shell.folder.glob("cache/packages/*/manifest.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "calls_before_loading": 0}))
    words = ["exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, SCRIPT, *rows]
    shell.run(*words, env={"TIMINGS": json.dumps(TIMINGS)})
    return json.loads((shell.folder / "report.json").read_text())


@pytest.fixture(scope="module")
def warmed(module_shell):
    return warm(module_shell, TIMINGS, 4, 400)


def test_the_fastest_engine_is_kept_and_serves(module_shell, warmed):
    scorer = warmed.result["networks"]["Scorer"]
    assert (scorer["engine"], scorer["why_eager"]) == ("openvino", None)
    assert scorer["engines"]["openvino"] > scorer["engines"]["onnxruntime"] > 1.05
    assert warmed.result["speedup_low"] > 1.05
    report = report_of(module_shell, 4)
    # The first call runs eagerly too, to check the package.
    assert (report["package_calls"], report["eager_calls"]) == (9, 1)


def test_a_fast_quick_engine_spares_inductors_build(warmed):
    assert warmed.result["networks"]["Scorer"]["engines"]["inductor"].endswith("and another engine is fast")
    assert "building with openvino" in warmed.out and "building with inductor" not in warmed.out


def test_large_calls_that_eager_does_faster_are_left_to_it(module_shell, warmed):
    # Half of the time is in small calls, which take 2 ms for 10. The other half stays as it is.
    assert warmed.result["speedup"] == pytest.approx(20 / 12, abs=0.01)
    assert warmed.result["calls_covered_pct"] == 50
    report = report_of(module_shell, 4, 400)
    assert (report["package_calls"], report["eager_calls"]) == (9, 11)
    assert report["modules"]["Scorer"]["reasons"]["a size at which eager is faster"] == 10


def test_a_package_is_withdrawn_if_the_programs_own_calls_do_not_show_its_gain(shell):
    fast_only_at_first = {engine: {**costs, "stored": 11} for engine, costs in TIMINGS.items()}
    done = warm(shell, fast_only_at_first, 4)
    scorer = done.result["networks"]["Scorer"]
    assert scorer["why_eager"] == "its package gave the program's calls no measurable speed-up"
    assert (scorer["engine"], done.result["packages"]) == (None, [])
    # Only the verdict stays, so that the next run builds nothing.
    assert [path.name for path in shell.folder.glob("cache/packages/*/*")] == ["manifest.json"]
    assert report_of(shell, 4)["package_calls"] == 0
