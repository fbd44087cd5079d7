"""The Chrome trace format, which torch's and Ascend's profilers write.

Its events are read a piece at a time. What is damaged is repaired or counted, and never stops the reading.
"""

import codecs
import functools
import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from runner.errors import Refused, refusing
from runner.formats.files import replacing
from runner.traces import trace as traces
from runner.traces.trace import Inputs, Ints, Message, NotATrace, Source, Trace, TraceReader

_PIECE_BYTES = 2**20
# No header and no single event comes near this.
_MAX_PENDING_BYTES = 32 * 2**20
# An event that does not decode is taken for damaged, not unfinished, once this much follows its start.
_LONG_EVENT = 2**17
_ARRAY_START = re.compile(rb'\A\s*\[(?=\s*\{)|"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*\{")
_EVENT_START = re.compile(
    r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|args|id|dur)"\s*:)|\}\s*(?=\]\s*(?:,\s*"|\}?\s*$))'
)
_NEXT_VALUE = re.compile(r"[^\s,]")
_NAME = re.compile(r'("name"\s*:\s*")(.*?)("\s*,\s*"(?:ph|cat|pid|tid|ts|dur|args)"\s*:)', re.DOTALL)
_NUMBER = re.compile(r"-?\d{1,18}(\.\d*)?([eE][-+]?\d{1,2})?")
NOTHING = msgspec.Raw(b"null")
# About 2096 in epoch nanoseconds. Sums of two such times still fit 64 bits.
_LATEST_NS = 4e18
_SHORTEST_FRAME_US = 200


class Arguments(msgspec.Struct, gc=False):
    correlation: int = -1
    # Ascend's word for the same.
    connection_id: int = -1
    allocated: int = msgspec.field(name="Total Allocated", default=-1)
    device_type: int = msgspec.field(name="Device Type", default=0)
    name: Any = None
    rank: Any = None
    address: int = msgspec.field(name="Addr", default=0)
    size: int = msgspec.field(name="Bytes", default=0)
    sequence: int | None = msgspec.field(name="Sequence number", default=None)
    # Left as text, since few of them differ.
    shapes: msgspec.Raw = msgspec.field(name="Input Dims", default=NOTHING)
    types: msgspec.Raw = msgspec.field(name="Input type", default=NOTHING)
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=NOTHING)
    collective: Any = msgspec.field(name="Collective name", default=None)
    elements_in: Any = msgspec.field(name="In msg nelems", default=None)
    elements_out: Any = msgspec.field(name="Out msg nelems", default=None)
    group_size: Any = msgspec.field(name="Group size", default=None)
    group: Any = msgspec.field(name="Process Group Name", default="")
    dtype: Any = ""
    # Ascend's words for a collective's elements and their type.
    count: Any = None
    data_type: Any = None


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    # Left as text: epoch microseconds with a fraction do not fit a float.
    ts: msgspec.Raw = msgspec.Raw(b"0")
    dur: float | str = 0.0
    args: Arguments | None = None
    id: Any = None


# Not strict: a tool that rewrites a trace may store 12 as 12.0 or "12".
_NO_ARGUMENTS = Arguments()
_FAST = msgspec.json.Decoder(list[Event], strict=False)
_LENIENT = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=lambda _: None)
_ENCODER = msgspec.json.Encoder(decimal_format="number")


class EventStream:
    """Iterate once for pairs of events and their repaired JSON. `source` is complete after that."""

    def __init__(self, path: Path, careful: bool = False) -> None:
        """`careful` checks every event's times, which is slow."""
        self.source = Source(path)
        # The mark of a step in which the program ended.
        self.unfinished_step: str | None = None
        # What our own capture sampled: a name, and microseconds from the first step's start to its start and end.
        self.host_spans: list[tuple[str, float, float]] = []
        self._careful = careful
        self._closed = False

    def __iter__(self) -> Iterator[tuple[list[Event], bytes]]:
        blocks = self._blocks()
        pending, bare = self._skip_header(blocks)
        for block in blocks:
            pending += block
            if not self._closed:
                events, text, pending = self._quickly(pending) or self._slowly(pending, final=False)
                yield events, text
            if len(pending) > _MAX_PENDING_BYTES:
                raise Refused(f"{self.source.path} is not a trace: {_MAX_PENDING_BYTES >> 20} MiB hold no event")
        if not self._closed:
            events, text, pending = self._slowly(pending, final=True)
            yield events, text
        # The format lets a bare array go without its last bracket, and Ascend's does.
        self.source.cut_off = self.source.cut_off or not (self._closed or bare)
        self._read_header(pending)

    def _blocks(self) -> Iterator[bytes]:
        with refusing(f"cannot read {self.source.path}", OSError), self.source.path.open("rb") as file:
            source: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            block = bytearray()
            try:
                # read1 returns the data before a truncation, where read would raise.
                while part := source.read1(_PIECE_BYTES):
                    block += part
                    if len(block) >= _PIECE_BYTES:
                        yield bytes(block)
                        block.clear()
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self.source.cut_off = True
            yield bytes(block)

    def _skip_header(self, blocks: Iterator[bytes]) -> tuple[bytes, bool]:
        head = b""
        for block in blocks:
            head = (head + block).removeprefix(codecs.BOM_UTF8)
            if start := _ARRAY_START.search(head):
                self._read_header(head[: start.start()])
                return head[start.end() :], b"traceEvents" not in start[0]
            if len(head) > _MAX_PENDING_BYTES or not head.lstrip().startswith(b"{"):
                break
        cause = "it has no traceEvents" if head else "it is empty"
        raise NotATrace(f"{self.source.path} is not a profiler trace: {cause}")

    def _read_header(self, outside: bytes) -> None:
        text = outside.decode(errors="replace")
        # Without it the rank comes from the file's name.
        if isinstance(stated := _header_field(text, "distributedInfo"), dict):
            numbers = {name: stated.get(name) for name in ("rank", "world_size")}
            self.source.distributed = {
                name: value for name, value in numbers.items() if type(value) is int and 0 <= value < 2**31
            }
        devices = _header_field(text, "deviceProperties")
        if isinstance(devices, list) and devices and isinstance(device := devices[0], dict):
            self.source.device_name = str(device.get("name") or "").encode(errors="replace").decode() or None
            self.source.capability = major if type(major := device.get("computeMajor")) is int else None
        if type(step := _header_field(text, "accelRunnerUnfinishedStep")) is int:
            self.unfinished_step = f"ProfilerStep#{step}"
        if spans := _header_field(text, "accelRunnerHostSpans"):
            with suppress(msgspec.ValidationError):
                self.host_spans = list(msgspec.convert(spans, list[tuple[str, int, int]]))

    def _quickly(self, pending: bytes) -> tuple[list[Event], bytes, bytes] | None:
        """Split after what looks like the last whole event. If the piece decodes, the split was right."""
        cuts = [found.start() + 1 for found in _BETWEEN_OBJECTS.finditer(pending, max(len(pending) - 2**15, 0))]
        for cut in () if self._careful else cuts[:-3:-1]:
            text = pending[:cut].lstrip(b" \t\r\n,")
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                return _FAST.decode(b"[%b]" % text), text, pending[cut:]
        return None

    def _slowly(self, pending: bytes, final: bool) -> tuple[list[Event], bytes, bytes]:
        """An event at a time. Stops at the array's end, or before an event that the next block may complete."""
        text, position = pending.decode(errors="surrogateescape"), 0
        events: list[Event] = []
        sound: list[bytes] = []
        while found := _NEXT_VALUE.search(text, position):
            position = found.start()
            if text[position] == "]":
                self._closed = True
                break
            try:
                end = _LENIENT.raw_decode(text, position)[1]
                source = text[position:end]
            except (ValueError, RecursionError):
                following = _EVENT_START.search(text, position)
                if not final and (following is None or len(text) - position < _LONG_EVENT):
                    break
                if following is None:
                    self.source.cut_off = True
                    self.source.lost += 1
                    position = len(text)
                    break
                end = following.start() + 1
                source = _NAME.sub(lambda name: name[1] + json.dumps(name[2])[1:-1] + name[3], text[position:end], 1)
            if read := self._read_one(source, source != text[position:end]):
                events.append(read[0])
                sound.append(read[1])
            position = end
        return events, b",".join(sound), text[position:].lstrip(" \t\r\n,").encode(errors="surrogateescape")

    def _read_one(self, source: str, changed: bool) -> tuple[Event, bytes] | None:
        encoded = source.encode(errors="replace")
        try:
            try:
                (event,) = _FAST.decode(b"[%b]" % encoded)
            except msgspec.DecodeError:
                encoded, changed = _ENCODER.encode(_LENIENT.decode(encoded.decode())), True
                (event,) = _FAST.decode(b"[%b]" % encoded)
            if not all(_NUMBER.fullmatch(time) for time in (bytes(event.ts).decode().strip('"'), str(event.dur))):
                raise ValueError("a time that is no number")
        except (ValueError, msgspec.DecodeError, RecursionError):
            self.source.lost += 1
            return None
        self.source.repaired += changed or encoded.decode() != source
        return event, encoded


def _header_field(text: str, name: str) -> Any:
    """None if it is absent or damaged. No figure depends on these fields alone."""
    if found := re.search(rf'"{name}"\s*:\s*(?=[\[{{\d])', text):
        with suppress(ValueError, RecursionError):
            return _LENIENT.raw_decode(text, found.end())[0]
    return None


def write_repaired(source: Path, target: Path) -> None:
    """A copy that viewers such as Perfetto open."""
    stream = EventStream(source, careful=True)
    with replacing(target) as scratch, gzip.open(scratch, "wb", compresslevel=1) as copy:
        separator = b""
        copy.write(b'{"traceEvents": [')
        for _, text in stream:
            if text:
                copy.write(separator + text)
                separator = b","
        copy.write(b'], "distributedInfo": %b}' % _ENCODER.encode(stream.source.distributed))


def _number_details(events: list[Event], arguments: list[Arguments], numbers: dict[Any, int]) -> Ints:
    """For each event, the number that `numbers` gives to its message or to the text of its inputs, or -1."""
    found = [-1] * len(events)
    for index, args in enumerate(arguments):
        if args.shapes is not NOTHING:
            values = bytes(args.values) if _values_matter(events[index].name) else b"null"
            found[index] = numbers[bytes(args.shapes), bytes(args.types), values]
        if args.collective or args.data_type:
            found[index] = numbers[_message(events[index].name, args)]
    return np.array(found, np.int32)


@functools.lru_cache(maxsize=4096)
def _values_matter(operator: str) -> bool:
    """Only for these do the values of arguments change the arithmetic. Others have thousands of distinct values."""
    return bool(re.search("conv|attention|attn", operator))


def _message(name: str, args: Arguments) -> Message:
    sizes = [size for size in (args.elements_in, args.elements_out, args.count) if type(size) is int]
    return Message(
        collective=str(args.collective or name),
        elements=max(sizes, default=None),
        dtype=str(args.dtype or args.data_type),
        group_size=args.group_size if type(args.group_size) is int else None,
        group=str(args.group),
    )


def _shape(sizes: Any) -> list[Any]:
    """A tensor's sizes, or those of a list of tensors. Empty if they are no whole numbers."""
    try:
        return msgspec.convert(sizes, list[int | list[int]], strict=False)
    except msgspec.ValidationError:
        return []


def _parse_inputs(texts: tuple[bytes, ...]) -> Inputs:
    return as_inputs(*(json.loads(text.decode(errors="replace")) for text in texts))


def as_inputs(shapes: Any, types: Any, values: Any) -> Inputs:
    if isinstance(shapes, str):
        # Ascend writes "2,3;\r\n3,4".
        shapes = [[int(size) for size in re.findall(r"\d{1,18}", shape)] for shape in shapes.split(";")]
        types = [kind.strip() for kind in types.split(";")] if isinstance(types, str) else types
    shapes = [_shape(shape) for shape in shapes] if isinstance(shapes, list) else []

    def for_each(texts: Any) -> list[str]:
        return [*map(str, texts if isinstance(texts, list) else []), *[""] * len(shapes)][: len(shapes)]

    return Inputs(shapes, for_each(types), for_each(values))


def _read_file(path: Path) -> Trace:
    try:
        return _read(EventStream(path))
    except ValueError:
        # A time is no number. The slow reading finds such events, and leaves them out.
        return _read(EventStream(path, careful=True))


def _read(stream: EventStream) -> Trace:
    labels: dict[Any, int] = defaultdict(count().__next__)
    threads: dict[Any, int] = defaultdict(count().__next__)
    details: dict[Any, int] = defaultdict(count().__next__)
    processes: dict[Any, str] = {}
    thread_ranks = {}
    # The parts of each of the trace's arrays.
    columns: dict[str, list[Ints]] = defaultdict(list)
    for events, text in stream:
        timed = [event for event in events if event.ph == "X" and (event.cat != "python_function" or _matters(event))]
        others = [event for event in events if event.ph in ("i", "M")]
        if b'"torch_to_npu"' in text:
            timed += [_as_launch(event) for event in events if event.ph == "s" and event.name == "torch_to_npu"]
        arguments = [event.args or _NO_ARGUMENTS for event in timed]
        if b'"rank"' in text:
            thread_ranks.update(_stated_ranks(timed, threads))
        processes |= {own.pid: str(own.args.name) for own in others if own.name == "process_name" and own.args}
        memory = [event for event in others if event.name == "[memory]" and event.args and event.args.allocated >= 0]
        start = _times(timed)
        lengths = np.array([event.dur for event in timed], np.float64) * 1000
        totals = [(own.args.allocated, own.args.device_type) for own in memory if own.args]
        changes = [(own.args.address, own.args.size, threads[own.pid, own.tid]) for own in memory if own.args]
        parts = {
            "start": start,
            "end": start + np.nan_to_num(lengths).clip(0, _LATEST_NS).round().astype(np.int64),
            "label": np.array([labels[event.cat, event.name] for event in timed], np.int32),
            "thread": np.array([threads[event.pid, event.tid] for event in timed], np.int32),
            # An event has at most one of the two ids, and the other is -1: all ones.
            "link": _whole([args.correlation & args.connection_id for args in arguments]),
            "detail": _number_details(timed, arguments, details),
            "sequence": _whole([-1 if args.sequence is None else args.sequence for args in arguments]).astype(np.int32),
            "memory": np.column_stack([_times(memory), _whole(totals).reshape(-1, 2)]),
            "allocations": _whole(changes).reshape(-1, 3),
        }
        for name, part in parts.items():
            columns[name].append(part)
    if not labels:
        raise NotATrace(f"{stream.source.path} is not a profiler trace: no event in it takes time")
    _add_host_spans(stream, columns, labels)
    # One at a time, so that only one column is ever held twice.
    arrays: dict[str, Any] = {name: np.concatenate(columns.pop(name)) for name in list(columns)}
    named = [((cat or "").lower(), "exit" if name == stream.unfinished_step else name) for cat, name in labels]
    trace = Trace(stream.source, labels=named, threads=list(threads), processes=processes, **arrays)
    trace.thread_ranks = thread_ranks
    trace.details = [key if isinstance(key, Message) else _parse_inputs(key) for key in details]
    if ("async_npu", "torch_to_npu") in named:
        _link_ascends_kernels(trace, named.index(("async_npu", "torch_to_npu")))
    return trace


def _matters(frame: Event) -> bool:
    """Python's frames are most of a trace with stacks, and a short one explains no gap."""
    return float(frame.dur) >= _SHORTEST_FRAME_US or frame.name.startswith(traces.MODULE_PREFIX)


def _stated_ranks(events: list[Event], threads: dict[Any, int]) -> dict[int, int]:
    """Two ranks may use the same process and thread numbers, so a stated rank becomes part of the thread."""
    found = {}
    for event in events:
        if event.args and type(rank := event.args.rank) is int and 0 <= rank < 2**31:
            event.tid = f"{event.tid} of rank {rank}"
            found[threads[event.pid, event.tid]] = rank
    return found


def _as_launch(flow: Event) -> Event:
    """Ascend launches from a thread of its own. This arrow starts in the operator, and its id is the kernel's start."""
    flow.args = Arguments(correlation=flow.id if type(flow.id) is int else -1)
    return flow


def _link_ascends_kernels(trace: Trace, arrow_label: int) -> None:
    is_arrow = trace.label == arrow_label
    on_device = np.array([trace.processes.get(pid) in traces.ASCEND_PROCESSES for pid, _ in trace.threads])
    pointed_at = on_device[trace.thread] & np.isin(trace.start, trace.link[is_arrow])
    trace.link[pointed_at] = trace.start[pointed_at]


def _add_host_spans(stream: EventStream, columns: dict[str, list[Ints]], labels: dict[Any, int]) -> None:
    spans = stream.host_spans
    marks = [labels[cat, name] for cat, name in labels if cat == "user_annotation" and traces.STEP_NAME.match(name)]
    if not spans or not marks:
        return
    is_mark = np.isin(np.concatenate(columns["label"]), marks)
    first_step = np.concatenate(columns["start"])[is_mark].min()
    times = first_step + (np.array([span[1:] for span in spans], np.float64).clip(0, 1e12) * 1000).astype(np.int64)
    columns["start"].append(times[:, 0])
    columns["end"].append(times[:, 1])
    columns["label"].append(np.array([labels["python_function", span[0]] for span in spans], np.int32))
    columns["thread"].append(np.full(len(spans), np.concatenate(columns["thread"])[is_mark][0], np.int32))
    for name in ("link", "detail", "sequence"):
        columns[name].append(np.full(len(spans), -1, np.int32))


def _whole(numbers: list[Any]) -> Ints:
    try:
        return np.array(numbers, np.int64)
    except OverflowError:
        # Some tools write ids as unsigned.
        return np.asarray(np.array(numbers, object) % 2**63, np.int64)


def _times(events: list[Event]) -> Ints:
    text = b" ".join([event.ts for event in events]).replace(b'"', b"")
    if re.search(rb"[^-+.\deE ]", text):
        raise ValueError("a time is no number")
    # Long doubles keep nanoseconds in epoch microseconds.
    times: Ints = np.fromstring(text, np.longdouble, sep=" ") if events else np.zeros(0)
    if len(times) != len(events):
        raise ValueError("a time is no number")
    return np.asarray((times * 1000).clip(-_LATEST_NS, _LATEST_NS).round(), np.int64)


CHROME = TraceReader((".json", ".json.gz"), _read_file, write_repaired)
