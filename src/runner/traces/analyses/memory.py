"""Allocated memory over time: the accelerator's if the trace has it, else the host's."""

import numpy as np

from runner.traces.analyses.table_analysis import TableAnalysis
from runner.traces.trace import Trace

_MAX_POINTS = 400


def _timeline(trace: Trace) -> list[tuple[int, int]]:
    """The highest point of each stretch, so that no peak is lost. Times count from the first record."""
    records = trace.memory[trace.memory_records()]
    if not len(records):
        return []
    stretches = np.array_split(records, min(len(records), _MAX_POINTS))
    peaks = (stretch[stretch[:, 1].argmax()] for stretch in stretches)
    return [(int(time_ns - records[0, 0]) // 1000, int(allocated)) for time_ns, allocated, _ in peaks]


MEMORY = TableAnalysis("memory.csv", ("time_us", "allocated_bytes"), _timeline)
