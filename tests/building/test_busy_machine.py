import os

import pytest
import torch
from support import busy_core

from runner.building.timing import time_ways

CPU = torch.device("cpu")


@pytest.fixture
def all_cores():
    """As many threads as cores, so that no core is left for another program."""
    before, threads = torch.get_num_threads(), max(len(os.sched_getaffinity(0)), 2)
    torch.set_num_threads(threads)
    yield threads
    torch.set_num_threads(before)


@pytest.fixture
def another_program():
    with busy_core():
        yield


def eager_over_package(times):
    return times["eager"][0] / times["package"][0]


def timed_with(alone_s, together_s):
    """A package that takes these times with one thread and with several, where eager always takes 1 s."""
    ways = {"eager": lambda: [1.0], "package": lambda: [alone_s if torch.get_num_threads() == 1 else together_s]}
    timing = time_ways(ways, CPU, is_decisive=False)
    return timing, timing.speedup(eager_over_package)


@pytest.mark.parametrize(("alone_s", "together_s", "expected"), [(2.0, 0.5, 0.5), (0.25, 0.5, 2.0), (0.8, 0.5, 1.25)])
def test_on_a_busy_machine_the_lower_speed_up_counts(all_cores, another_program, alone_s, together_s, expected):
    timing, speedup = timed_with(alone_s, together_s)
    assert timing.was_busy and (speedup.low, speedup.median, speedup.high) == (expected,) * 3
    assert torch.get_num_threads() == all_cores


@pytest.mark.parametrize(("threads", "package_s", "is_kept"), [(None, 0.88, False), (None, 0.7, True), (1, 0.88, True)])
def test_a_small_speed_up_needs_a_free_core_for_each_thread(all_cores, another_program, threads, package_s, is_kept):
    torch.set_num_threads(threads or all_cores)
    timing, _ = timed_with(package_s, package_s)
    assert timing.package_speedup(eager_over_package).reaches(1.05) == is_kept


def test_a_program_with_one_thread_is_timed_once(all_cores, another_program):
    torch.set_num_threads(1)
    timing, speedup = timed_with(0.5, 4.0)
    assert not timing.was_busy and speedup.median == 2
