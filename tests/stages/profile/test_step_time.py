"""The script's own step time, whatever its rhythm."""

import pytest

from runner.inject.profiling.step_times import HostStep, Loader, find_period, is_enough, measure, steps_to_record

EIGHT_WORKERS = Loader(workers=8, prefetch_factor=2)


def made_steps(times, profiled=()):
    """All that a step takes beyond 40 ms is waiting for data."""
    return [HostStep(seconds, at in profiled, None, seconds - 0.04) for at, seconds in enumerate(times)]


def bursts(count, period=8):
    return [0.68 if at % period == period - 1 else 0.04 for at in range(count)]


@pytest.mark.parametrize("count", range(50, 58))
def test_only_whole_periods_count_wherever_the_run_ends(count):
    times = bursts(count)
    # The workers got ahead while the trace was saved.
    times[31] = 0.3
    found = measure(made_steps(times, profiled=range(12, 25)), EIGHT_WORKERS)
    assert (found.period, found.mean_s) == (8, pytest.approx(0.12))


@pytest.mark.parametrize(
    ("times", "loader", "period"),
    [
        (bursts(17, period=4), Loader(), 4),
        (bursts(3), EIGHT_WORKERS, 8),
        ([0.04] * 40, EIGHT_WORKERS, 1),
        ([0.001] * 5 + [0.01] + [0.001] * 5 + [0.01], Loader(), 1),
    ],
    ids=["seen", "too early to tell", "the loader keeps up", "a busy machine"],
)
def test_the_period(times, loader, period):
    assert find_period(made_steps(times), loader) == period


def test_the_window_is_whole_periods():
    assert [steps_to_record(3, period, on_device=False) for period in (1, 2, 8, 100)] == [3, 4, 8, 3]
    assert steps_to_record(3, 8, on_device=True) == 9


def test_timing_goes_on_only_while_the_time_is_uncertain_and_not_for_long():
    steady, window = [0.1] * 20, range(12, 20)
    assert is_enough(made_steps(steady, window), 0, Loader())
    steady[5] = 1.0
    assert not is_enough(made_steps(steady, window), 0, Loader())
    assert is_enough(made_steps(steady + [0.1] * 40, window), 40, Loader())
    assert is_enough(made_steps([60.0] * 4, range(1, 4)), 0, Loader())


BURSTY = """
    import sys, time, torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return int(sys.argv[1])
        def __getitem__(self, index):
            time.sleep(0.6)
            return {"ids": torch.ones(40, dtype=torch.int64), "attention_mask": torch.arange(40) < 4}
    class Net(torch.nn.Embedding):
        def forward(self, ids, attention_mask): return super().forward(ids).sum()
    net = Net(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for batch in torch.utils.data.DataLoader(Slow(), num_workers=6):
        net(**batch).backward()
        optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "recorded"), [(100, 6), (22, 4)])
def test_the_window_covers_a_loaders_burst_as_far_as_the_script_goes(shell, steps, recorded):
    done = shell.run("job=profile_script", f"profile.script={shell.write('a.py', BURSTY)}", "device=cpu", "--", steps)
    result, findings = done.result, {finding["kind"]: finding for finding in done.result["findings"]}
    assert result["ranks"][0]["steps"] == recorded
    if recorded == 6:
        # Sleeping sets these times, so they hold on a busy machine too.
        assert [result["step_us"], result["mean_step"]["step_us"]] == pytest.approx([100_000] * 2, rel=0.1)
        assert "has num_workers=6; try num_workers=24" in findings["data_loading"]["advice"]
        assert findings["padding"]["share_pct"] == pytest.approx(90) and "rare_stall" not in findings
    else:
        assert result["overhead_pct"] is None and result["stopped_at_step"] is None
