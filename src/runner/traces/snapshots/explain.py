"""What one device's memory was used for: at its peak, from step to step, and when it ran out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

from runner.traces.snapshots.allocator import Action, Allocator, Segment, Unused, python_frames

_MAX_LINES = 50
_MAX_POINTS = 400
_MIN_STEPS = 3
# A line grows if it holds more after this share of the steps.
_GROWING_SHARE = 0.8


@dataclass(frozen=True)
class Line:
    line: str
    size_bytes: int
    tensors: int


@dataclass(frozen=True)
class Growth:
    line: str
    step_bytes: int


@dataclass(frozen=True)
class Moment:
    # How many actions of the history come before it.
    position: int
    allocated_bytes: int
    reserved_bytes: int
    # The largest first.
    lines: list[Line]
    unused: Unused


@dataclass(frozen=True)
class OutOfMemory:
    # In the whole history. The rest is about the last one.
    times: int
    requested_bytes: int
    device_free_bytes: int
    moment: Moment


@dataclass
class DeviceMemory:
    file: str
    device: int
    actions: int
    is_expandable: bool
    peak: Moment
    peak_reserved_bytes: int
    # How many steps were found in the history.
    steps: int
    growth: list[Growth]
    out_of_memory: OutOfMemory | None
    mismatches: int
    # Position, allocated bytes and reserved bytes: the highest point of each stretch, so that no peak is lost.
    curve: list[tuple[int, int, int]] = field(default_factory=list)


def explain(file: str, device: int, segments: list[Segment], history: list[Action]) -> DeviceMemory:
    allocator, points = Allocator(segments, history), []
    for position in range(len(history) + 1):
        allocator.advance(position)
        points.append((position, allocator.allocated, allocator.reserved))
    peak = max(points, key=lambda point: point[1])[0]
    failures = [position for position, action in enumerate(history) if action.action == "oom"]
    steps = _step_starts(history)

    allocator, moments, held = Allocator(segments, history), {}, {}
    for position in sorted({peak, *failures[-1:], *steps}):
        allocator.advance(position)
        held[position], tensors = allocator.by_line()
        if position in (peak, *failures[-1:]):
            lines = [Line(line, size, tensors[line]) for line, size in held[position].most_common(_MAX_LINES)]
            moments[position] = Moment(position, allocator.allocated, allocator.reserved, lines, allocator.unused())
    failure = None
    if failures:
        action = history[failures[-1]]
        failure = OutOfMemory(len(failures), action.size, action.device_free, moments[failures[-1]])
    stretch = -(-len(points) // _MAX_POINTS)
    stretches = (points[start : start + stretch] for start in range(0, len(points), stretch))
    return DeviceMemory(
        file=file,
        device=device,
        actions=len(history),
        is_expandable=any(segment.is_expandable for segment in segments),
        peak=moments[peak],
        peak_reserved_bytes=max(point[2] for point in points),
        steps=len(steps),
        growth=_growth([held[position] for position in steps]),
        out_of_memory=failure,
        mismatches=allocator.mismatches,
        curve=[(part[0][0], max(point[1] for point in part), max(point[2] for point in part)) for part in stretches],
    )


def _step_starts(history: list[Action]) -> list[int]:
    """A snapshot marks no steps. But some allocations come once in each, at even distances through the history."""
    positions: dict[Any, list[int]] = defaultdict(list)
    for position, action in enumerate(history):
        if action.action == "alloc":
            stack = hash(tuple((frame["filename"], str(frame.get("line"))) for frame in python_frames(action.frames)))
            positions[stack, action.size].append(position)
            # Sizes vary with the batch.
            positions[stack, None].append(position)
    by_count: dict[int, list[list[int]]] = defaultdict(list)
    for places in positions.values():
        distances = [after - before for before, after in pairwise(places)]
        if len(places) >= _MIN_STEPS and max(distances) <= 1.5 * min(distances) and 2 * sum(distances) >= len(history):
            by_count[len(places)].append(places)
    if not by_count:
        return []
    most_common = max(by_count, key=lambda steps: len(by_count[steps]))
    starts = min(by_count[most_common])
    # Of a long history, the latest steps are enough.
    return starts[-100:]


def _growth(held: list[Counter[str]]) -> list[Growth]:
    """What is made once, such as the optimizer's state, does not count."""
    found = []
    for line in held[-1] if held else ():
        changes = [after[line] - before[line] for before, after in pairwise(held)]
        if sum(change > 0 for change in changes) >= max(_GROWING_SHARE * len(changes), 2) and sum(changes) > 0:
            found.append(Growth(line, int(median(changes))))
    return sorted(found, key=lambda growth: -growth.step_bytes)[:_MAX_LINES]
