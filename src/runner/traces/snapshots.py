"""What one device's memory was used for: at its peak, from step to step, and when it ran out.

The file of `torch.cuda.memory._dump_snapshot` gives the allocator's state at any moment of its history. It is a pickle,
and only its plain data is loaded.
"""

import pickle
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NoReturn

import msgspec

from runner.errors import Refused, refusing

SUFFIXES = (".pickle", ".pkl")
# Reading a snapshot takes about seven times its size in memory.
MAX_GIB = 1
_PICKLE_START = b"\x80"
BEFORE_HISTORY = "(before the history)"
NO_STACK = "(no Python stack, as in the backward pass)"
_INSIDE_TORCH = re.compile(r"[/\\]torch(_npu)?[/\\]")
_FREES = ("free_requested", "free")
_RESERVES = ("segment_alloc", "segment_map")
_RELEASES = ("segment_free", "segment_unmap")
# Every block is a multiple of this.
_BLOCK_BYTES = 512
_MAX_LINES = 50
_MAX_POINTS = 400
_MIN_STEPS = 3
# A line grows if it holds more after this share of the steps.
_GROWING_SHARE = 0.8


class Made(msgspec.Struct, gc=False):
    real_size: int | None = None
    frames: Any = None


class Block(msgspec.Struct, gc=False):
    size: int
    state: str
    requested_size: int | None = None
    # Thousands of events share their frames, so these are left as they are.
    frames: Any = None
    # Up to torch 2.0, a block has its stack here. A free block lists the tensors that it once held.
    history: list[Made] = []

    def __post_init__(self) -> None:
        if self.history:
            self.frames = self.history[0].frames
            self.requested_size = self.requested_size or self.history[0].real_size


class Segment(msgspec.Struct, gc=False):
    """Memory that the allocator has from the driver. Its blocks follow each other."""

    address: int
    total_size: int
    blocks: list[Block]
    device: int = 0
    is_expandable: bool = False


class Action(msgspec.Struct, gc=False):
    action: str
    size: int = 0
    addr: int = 0
    frames: Any = None
    # What the driver had free, when the action is "oom".
    device_free: int = 0


class Snapshot(msgspec.Struct):
    # As they were at the end.
    segments: list[Segment]
    # The history of each device, which may begin at any time.
    device_traces: list[list[Action]] = []


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and a snapshot holds only plain data")


def is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in SUFFIXES or file.read(1) == _PICKLE_START


def _read(path: Path) -> Snapshot:
    try:
        with refusing(f"cannot read {path}", OSError), path.open("rb") as file:
            data = _PlainData(file).load()
    except (MemoryError, Refused):
        raise
    except Exception as error:
        # A damaged pickle can raise almost any exception.
        raise Refused(f"{path} is no memory snapshot, or is damaged: {str(error) or type(error).__name__}") from error
    with refusing(f"{path} is no memory snapshot", msgspec.ValidationError):
        # `torch.cuda.memory_snapshot` gives the segments alone.
        return msgspec.convert({"segments": data} if isinstance(data, list) else data, Snapshot)


@dataclass(frozen=True)
class Unused:
    """Reserved bytes that no tensor has, by their cause."""

    empty_segments: int
    between_tensors: int
    awaiting_stream: int
    rounding: int
    largest_free: int


def _python_frames(frames: Any) -> list[dict[str, Any]]:
    if not isinstance(frames, list):
        return []
    frames = [frame for frame in frames if isinstance(frame, dict) and isinstance(frame.get("filename"), str)]
    return [frame for frame in frames if frame["filename"].endswith((".py", ">")) or "ipykernel" in frame["filename"]]


def _line_of(frames: Any) -> str:
    """The innermost line outside torch, since that is what a user can change."""
    stack = _python_frames(frames)
    if not stack:
        return NO_STACK
    frame = next((frame for frame in stack if not _INSIDE_TORCH.search(frame["filename"])), stack[0])
    return f"{frame['filename'].rpartition('-packages/')[2]}:{frame.get('line')} in {frame.get('name')}"


class Allocator:
    """It starts at the first action. Only the last state is stored, so the first is found by undoing the history."""

    def __init__(self, segments: list[Segment], history: list[Action]) -> None:
        self._history, self.position = history, 0
        self.is_expandable = any(segment.is_expandable for segment in segments)
        # By address: a tensor's size and frames, the size of a freed one that a stream still uses, a segment's size.
        self._live: dict[int, tuple[int, Any]] = {}
        self._awaiting: dict[int, int] = {}
        self._segments = {segment.address: segment.total_size for segment in segments}
        for segment in segments:
            address = segment.address
            for block in segment.blocks:
                if block.state == "active_allocated":
                    self._live[address] = (block.requested_size or block.size, block.frames or None)
                elif block.state != "inactive":
                    self._awaiting[address] = block.requested_size or block.size
                address += block.size
        # Allocations that the end does not account for, as when the history was stopped early.
        self.mismatches = 0
        for action in reversed(history):
            self._undo(action)
        self.allocated = sum(size for size, _ in self._live.values())
        self.reserved = sum(self._segments.values())

    def _undo(self, action: Action) -> None:
        if action.action == "alloc":
            self.mismatches += self._live.pop(action.addr, None) is None
        elif action.action in _FREES:
            self._awaiting.pop(action.addr, None)
            self._live[action.addr] = (action.size, None)
        elif action.action == "free_completed":
            self._awaiting[action.addr] = action.size
        elif action.action in _RESERVES:
            self._release(action.addr, action.size)
        elif action.action in _RELEASES:
            self._segments[action.addr] = action.size

    def advance(self, position: int) -> None:
        for action in self._history[self.position : position]:
            if action.action == "alloc":
                self._live[action.addr] = (action.size, action.frames or [])
                self.allocated += action.size
            elif action.action in _FREES:
                self.allocated -= self._live.pop(action.addr, (0, None))[0]
                if action.action == "free_requested":
                    self._awaiting[action.addr] = action.size
            elif action.action == "free_completed":
                self._awaiting.pop(action.addr, None)
            elif action.action in _RESERVES:
                self._segments[action.addr] = action.size
                self.reserved += action.size
            elif action.action in _RELEASES:
                self._release(action.addr, action.size)
                self.reserved -= action.size
        self.position = position

    def _release(self, address: int, size: int) -> None:
        """An expandable segment gives back any part of itself."""
        if self._segments.get(address) == size:
            del self._segments[address]
            return
        for start, length in list(self._segments.items()):
            if start < address + size and address < start + length:
                del self._segments[start]
                rest = {start: address - start, address + size: start + length - address - size}
                self._segments.update({begin: left for begin, left in rest.items() if left > 0})

    def by_line(self) -> tuple[Counter[str], Counter[str]]:
        """The bytes and the number of the live tensors."""
        sizes, tensors = Counter[str](), Counter[str]()
        for size, frames in self._live.values():
            line = BEFORE_HISTORY if frames is None else _line_of(frames)
            sizes[line] += size
            tensors[line] += 1
        return sizes, tensors

    def unused(self) -> Unused:
        taken = {**self._awaiting, **{address: size for address, (size, _) in self._live.items()}}
        addresses, empty, holes = sorted(taken), [], []
        for start, end in self._ranges():
            inside = addresses[bisect_left(addresses, start) : bisect_left(addresses, end)]
            if not inside:
                empty.append(end - start)
                continue
            ends = [address - (-taken[address] // _BLOCK_BYTES) * _BLOCK_BYTES for address in inside]
            holes += [max(stop - begin, 0) for begin, stop in zip([start, *ends], [*inside, end], strict=True)]
        awaiting = sum(self._awaiting.values())
        rounding = self.reserved - self.allocated - awaiting - sum(empty) - sum(holes)
        return Unused(sum(empty), sum(holes), awaiting, max(rounding, 0), max(empty + holes, default=0))

    def _ranges(self) -> list[tuple[int, int]]:
        """A tensor may lie across the parts of an expandable segment."""
        ranges: list[tuple[int, int]] = []
        for start, size in sorted(self._segments.items()):
            if self.is_expandable and ranges and ranges[-1][1] == start:
                ranges[-1] = (ranges[-1][0], start + size)
            else:
                ranges.append((start, start + size))
        return ranges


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
    curve: list[tuple[int, int, int]]


def explain_devices(path: Path, name: str) -> Iterator[DeviceMemory]:
    snapshot = _read(path)
    histories = {device: history for device, history in enumerate(snapshot.device_traces) if history}
    for device in sorted({*histories, *(segment.device for segment in snapshot.segments)}):
        segments = [segment for segment in snapshot.segments if segment.device == device]
        yield _explain(name, device, segments, histories.get(device, []))


def _explain(file: str, device: int, segments: list[Segment], history: list[Action]) -> DeviceMemory:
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
        is_expandable=allocator.is_expandable,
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
            stack = hash(tuple((frame["filename"], str(frame.get("line"))) for frame in _python_frames(action.frames)))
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
    # Of a long history, the latest steps are enough.
    return min(by_count[most_common])[-100:]


def _growth(held: list[Counter[str]]) -> list[Growth]:
    """What is made once, such as the optimizer's state, does not count."""
    found = []
    for line in held[-1] if held else ():
        changes = [after[line] - before[line] for before, after in pairwise(held)]
        if sum(change > 0 for change in changes) >= max(_GROWING_SHARE * len(changes), 2) and sum(changes) > 0:
            found.append(Growth(line, int(median(changes))))
    return sorted(found, key=lambda growth: -growth.step_bytes)[:_MAX_LINES]
