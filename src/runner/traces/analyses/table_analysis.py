"""An analysis that turns each trace into the rows of one CSV file, such as the memory allocated over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from runner.traces.trace import Trace

_MAX_POINTS = 400


@dataclass(frozen=True)
class TableAnalysis:
    file: str
    # The profile stage puts `rank` and `window` before these. A rank's traces are its windows, counted from 0.
    columns: Sequence[str]
    # The rows are kept after the trace is freed, so there should be few of them.
    rows: Callable[[Trace], Sequence[Sequence[object]]]


def _memory_over_time(trace: Trace) -> list[tuple[int, int]]:
    """The highest point of each stretch, so that no peak is lost. Times count from the first record."""
    records = trace.memory[trace.memory_records()]
    if not len(records):
        return []
    stretches = np.array_split(records, min(len(records), _MAX_POINTS))
    peaks = (stretch[stretch[:, 1].argmax()] for stretch in stretches)
    return [(int(time_ns - records[0, 0]) // 1000, int(allocated)) for time_ns, allocated, _ in peaks]


MEMORY = TableAnalysis("memory.csv", ("time_us", "allocated_bytes"), _memory_over_time)
