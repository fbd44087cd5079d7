"""The files of a profile run. The long ones are written a rank at a time."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.formats.files import csv_text, replacing, write_text
from runner.stages.profile import result as files
from runner.stages.profile.analysis import Analysis
from runner.stages.profile.result import ProfileResult, RankResult
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.traces.analyses.timeline import coarsened
from runner.traces.read.registry import reader_for
from runner.traces.trace import Ints

Rows = Iterator[Sequence[object]]
# These keep the report at a few MB, whatever the trace.
_TIMELINE_RANKS, _TIMELINE_SPANS, _TIMELINE_NAMES = 128, 60_000, 5000


def write_tables(analysis: Analysis, result: ProfileResult, directory: Path) -> None:
    header = [field.name for field in dataclasses.fields(RankResult)]
    tables: dict[str, Rows] = {
        files.RANKS_FILE: itertools.chain([header], map(dataclasses.astuple, result.ranks)),
        files.STEPS_FILE: _steps(analysis, result),
        files.KERNELS_FILE: _kernels(analysis),
        files.OPERATORS_FILE: _operators(analysis, result),
        files.COLLECTIVES_FILE: _collectives(analysis),
        files.MODULES_FILE: _modules(analysis),
        files.GAPS_FILE: _gaps(analysis),
        files.PEAK_FILE: _live_at_peak(analysis),
        **{file: _added_table(analysis, file) for file in TABLE_ANALYSES},
    }
    for name, rows in tables.items():
        path = directory / name
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as table:
            while some := list(itertools.islice(rows, 1000)):
                table.write(csv_text(some))
    write_text(directory / files.TIMELINE_FILE, json.dumps(_timeline(analysis, result), separators=(",", ":")))
    mended = directory / files.REPAIRED_FOLDER
    for index, damaged in enumerate(analysis.damaged):
        if write_repaired := reader_for(damaged.path).write_repaired:
            mended.mkdir(exist_ok=True)
            write_repaired(damaged.path, mended / f"{index}_{damaged.path.name.removesuffix('.gz')}.gz")
    if analysis.damaged and mended.exists():
        result.notes.append(f"Copies that Perfetto opens are in {mended}.")


def _steps(analysis: Analysis, result: ProfileResult) -> Rows:
    yield ["rank", "step", *result.mean_step, "device"]
    for device in analysis.devices:
        yield from ([device.rank.number, step, *times.values(), device.name] for step, times in device.steps)


def _kernels(analysis: Analysis) -> Rows:
    yield ["rank", "kind", "name", "step_us", "step_calls"]
    for name, time_us in analysis.time_us.most_common():
        yield ["all", *name, time_us / analysis.total_steps, analysis.calls[name] / analysis.total_steps]
    for number, rank in analysis.ranks.items():
        for name, time_us in rank.time_us.most_common():
            yield [number, *name, time_us / len(rank.first.steps), rank.calls[name] / len(rank.first.steps)]


def _summed(windows: Iterator[dict[Any, Ints]]) -> list[tuple[Any, list[Any]]]:
    """Each key with the sums of its figures over a rank's windows."""
    totals: Any = Counter()
    for window in windows:
        totals.update(window)
    return [(key, figures.tolist()) for key, figures in totals.items()]


def _operators(analysis: Analysis, result: ProfileResult) -> Rows:
    measured = ("operator", "input_shapes", "dtype", "calls", "device_us", "flops", "bytes")
    yield ["rank", *measured, "tflops_per_s", "gb_per_s", "self_us", "bound", "roofline_pct"]
    for number, rank in analysis.ranks.items():
        totals = _summed(details.operators for details in rank.details())
        for operator, (calls, time_ns, self_ns) in sorted(totals, key=lambda entry: -entry[1][1]):
            call_ns = time_ns / calls
            tflops = operator.flops and operator.flops / call_ns / 1000
            gb_s = operator.bytes and operator.bytes / call_ns
            row = [number, operator.operator, operator.input_shapes, operator.dtype, calls, time_ns / 1000]
            row += [operator.flops, operator.bytes, tflops, gb_s, self_ns / 1000]
            yield [*row, *_on_roofline(tflops, gb_s, result)]


def _on_roofline(tflops: float | None, gb_s: float | None, result: ProfileResult) -> tuple[str | None, float | None]:
    """Which limit of the device the operator is nearer to, and how near."""
    if not gb_s or not result.peak_tflops or not result.memory_gb_s:
        return None, None
    of_compute = 100 * (tflops or 0) / result.peak_tflops
    of_memory = 100 * gb_s / result.memory_gb_s
    return ("compute", of_compute) if of_compute > of_memory else ("memory", of_memory)


def _collectives(analysis: Analysis) -> Rows:
    measured = ("collective", "group_size", "message_bytes", "device_us")
    yield ["rank", *measured, "bus_gb_s", "step", "transfer_us", "wait_us"]
    for number, rank in analysis.ranks.items():
        for collective in (collective for details in rank.details() for collective in details.collectives):
            transfer_us = analysis.network.transfer_us(collective)
            wait_us = None if transfer_us is None else round(collective.device_us - transfer_us, 3)
            yield [number, *collective[: len(measured)], collective.bus_gb_s, collective.step, transfer_us, wait_us]


def _modules(analysis: Analysis) -> Rows:
    yield ["rank", "module", "class", "calls", "forward_us", "backward_us", "outer_forward_us", "outer_backward_us"]
    for number, rank in analysis.ranks.items():
        totals = _summed(details.modules for details in rank.details())
        for key, (calls, *times_ns) in sorted(totals, key=lambda entry: -entry[1][1] - entry[1][2]):
            yield [number, *key, calls, *(time_ns / 1000 for time_ns in times_ns)]


def _gaps(analysis: Analysis) -> Rows:
    yield ["rank", "step", "start_us", "length_us", "cause", "function", "inner_function", "device"]
    for device in analysis.devices:
        yield from ([device.rank.number, *dataclasses.astuple(gap), device.name] for gap in device.gaps)


def _live_at_peak(analysis: Analysis) -> Rows:
    yield ["rank", "module_class", "operator", "live_bytes", "tensors"]
    for number, rank in analysis.ranks.items():
        windows = [details.live_at_peak for details in rank.details()]
        highest = max(windows, key=lambda rows: sum(row[2] for row in rows))
        yield from ([number, *row] for row in highest)


def _added_table(analysis: Analysis, file: str) -> Rows:
    yield ["rank", "window", *TABLE_ANALYSES[file].columns]
    for number, rank in analysis.ranks.items():
        for window, details in enumerate(rank.details()):
            yield from ([number, window, *row] for row in details.tables[file])


def _timeline(analysis: Analysis, result: ProfileResult) -> dict[str, Any]:
    """A span is its start and length in microseconds, its kind, the index of its name, and its number of events."""
    first = list(analysis.ranks)[:_TIMELINE_RANKS]
    shown = [number for number in analysis.ranks if number in first or number == result.straggler]
    names: dict[str, int] = {"…": 0}

    def index_of(name: str) -> int:
        return names.setdefault(name, len(names)) if len(names) < _TIMELINE_NAMES else names.get(name, 0)

    ranks = []
    for number in shown:
        timeline = next(analysis.ranks[number].details()).timeline
        limit = max(_TIMELINE_SPANS // len(shown) // max(len(timeline.tracks), 1), 10)
        tracks = {
            track: [
                [round(start, 1), round(end - start, 1), kind, index_of(name), events]
                for start, end, kind, name, events in coarsened(spans, limit)
            ]
            for track, spans in timeline.tracks.items()
        }
        ranks.append({"rank": number, "step": timeline.step, "length_us": timeline.length_us, "tracks": tracks})
    return {"format": 1, "names": list(names), "ranks": ranks}
