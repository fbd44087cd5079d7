import pytest
from made_traces import analyse, steps, text
from support import read_table

LIMIT = "profile.max_regression_pct=1"


def test_the_reference_traces(reference_data):
    rows = read_table(reference_data / "traces" / "expected.csv")
    assert len(rows) == 9
    for row in rows:
        (rank,) = analyse(reference_data / "traces" / row.pop("file")).ranks
        assert {name: getattr(rank, name) for name in row} == pytest.approx(
            {k: float(v) for k, v in row.items()}, rel=1e-4
        )


def test_ascends_own_figures(reference_data):
    folder = reference_data / "traces" / "ascend_two_ranks"
    names = {"compute_us": "Computing", "exposed_comm_us": "Communication(Not Overlapped)", "idle_us": "Free"}
    names.update(comm_us="Communication", span_us="Stage")
    ranks = analyse(folder).ranks
    assert [rank.rank for rank in ranks] == [0, 1]
    for rank in ranks:
        (vendor,) = read_table(next(folder.glob(f"rank{rank.rank}*/*/step_trace_time.csv")))
        for ours, theirs in names.items():
            assert getattr(rank, ours) == pytest.approx(float(vendor[theirs]), rel=1e-3)


def test_the_slow_loader_and_a_healthy_trace(reference_data):
    slow = analyse(reference_data / "traces" / "v100_slow_loader_2021.json.gz")
    # From the raw events: the five periods between the ends of the steps' kernels. TensorBoard's plugin also counts
    # the first step from its host mark, and gets 177,592 µs and 33.4%.
    (rank,) = slow.ranks
    assert (rank.steps, round(rank.step_us), round(rank.data_loading_pct, 1)) == (6, 175521, 32.6)
    assert slow.findings[0].evidence.startswith("33% of the step waits for data")
    healthy = analyse(reference_data / "traces" / "h100_qwen.json.gz")
    assert not healthy.findings and healthy.peak_memory_gib > 0.9


@pytest.mark.parametrize(("name", "rank"), [("cpu_only", 34), ("no_rank", 0)])
def test_host_events_get_the_same_split(reference_data, name, rank):
    (found,) = analyse(reference_data / "traces" / f"{name}.json.gz").ranks
    assert found.rank == rank and found.comm_us > 0
    assert found.compute_us + found.exposed_comm_us + found.idle_us == pytest.approx(found.span_us)


def test_windows_ranks_and_the_straggler_without_torch(shell):
    for rank, (kernel, comm) in enumerate([(4000, 5500), (9000, 500), (4100, 5400)]):
        for first in (0, 10):
            shell.write(f"traces/{rank}_{first}.json", text(steps(2, comm=comm, kernel=kernel, first=first), rank))
    shell.write("traces/notes.json", "{}")
    shell.write("poison/torch.py", "raise SystemExit(99)")
    done = shell.run("job=analyze_traces", "profile.traces=traces", env={"PYTHONPATH": str(shell.folder / "poison")})
    result = done.result
    assert (result["world_size"], result["straggler"], [rank["steps"] for rank in result["ranks"]]) == (4, 1, [4, 4, 4])
    assert [finding["kind"] for finding in result["findings"]] == ["straggler"]
    assert "1 file left out" in done.out and len(done.table("steps.csv")) == 12


def test_a_baseline_gives_a_diff_and_can_fail_the_run(shell):
    shell.write("before.json", text(steps()))
    shell.write("after.json", text(steps(kernel=10820)))
    assert not shell.run("job=analyze_traces", "profile.traces=before.json").result["findings"]
    words = ["job=analyze_traces", "profile.traces=after.json"]
    done = shell.run(*words, "profile.baseline=latest", "profile.max_regression_pct=19", code=1)
    assert "20.0% longer" in done.err
    assert {"kind": "kernel", "name": "gemm", "baseline_us": 9000, "now_us": 10820} in done.result["changes"]
    shell.run(*words, "profile.baseline=before.json", "profile.max_regression_pct=21")


def test_a_change_within_the_noise_is_none_and_compare_gives_ratios(shell):
    uneven = [*steps(2), *({**own, "ts": own["ts"] + 9000} for own in steps(2, first=2))]
    shell.write("even.json", text(steps(4)))
    shell.write("uneven.json", text(uneven))
    slow = shell.run("job=analyze_traces", "profile.traces=uneven.json", "profile.baseline=even.json", LIMIT)
    assert slow.result["regression_low_pct"] < 0 < 10 < slow.result["regression_pct"]
    assert "no measurable change" in slow.out
    fast = shell.run("job=analyze_traces", "profile.traces=even.json", "profile.baseline=latest")
    compared = shell.run("compare", slow.directory, fast.directory).out
    assert f"{fast.result['regression_pct']:.1f}%" in compared and "(0.75×)" in compared
    assert len(compared.splitlines()) < 40


def test_refusals(shell):
    assert "needs profile.traces" in shell.refused("job=analyze_traces")
    assert "not a profiler trace" in shell.refused(
        "job=analyze_traces", f"profile.traces={shell.write('a.json', 'hi')}"
    )


def test_nothing_is_concluded_from_a_cut_off_trace(shell):
    whole = text(steps(4, loading=9000))
    shell.write("whole.json", whole)
    shell.write("cut.json", whole[:-500])
    done = shell.run("job=analyze_traces", "profile.traces=cut.json")
    assert done.result["cut_off"] and not done.result["findings"] and "No finding" not in done.out
    assert "cut off" in shell.refused("job=analyze_traces", "profile.traces=whole.json", "profile.baseline=cut.json")
