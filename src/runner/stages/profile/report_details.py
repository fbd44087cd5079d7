"""The plots and the longer tables of a profile run. The terminal shows only the tables' first rows."""

import csv
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from runner.display.blocks import Block, Plot, Table, Timeline, bars
from runner.display.numbers import duration_us, size
from runner.display.run_files import RunFiles
from runner.stages.profile import result as files

_ROWS_IN_PAGE = 200
_CELL_WIDTH = 120
Row = dict[str, str]
# These add up to a step.
CATEGORIES = {
    "compute_us": "compute",
    "exposed_comm_us": "exposed communication",
    "exposed_copy_us": "exposed copy",
    "data_loading_us": "idle: data loading",
    "host_wait_us": "idle: host",
    "kernel_wait_us": "idle: between kernels",
    "other_idle_us": "idle: cause not recorded",
}
_COLOURS = ("#3f8f5b", "#3b6fb6", "#8f63b8", "#d9622b", "#e6b23c", "#9aa3ad", "#d5dae2")
# The label, the pattern in the operator's name, and the colour.
_KINDS_OF_DOT = (
    ("attention", "attention|attn", "#d9622b"),
    ("convolution", "convolution", "#3b6fb6"),
    ("matrix product", "mm$", "#3f8f5b"),
)
_MAX_BARS = 32
_MAX_LINES = 8
_MAX_DOTS = 300


def _first_ranks_rows(run: RunFiles, name: str) -> list[Row]:
    """The file may be long, with many ranks. A run of the first release does not have it."""
    if not (run.directory / name).exists():
        return []
    csv.field_size_limit(2**30)
    with (run.directory / name).open(encoding="utf-8", newline="") as table:
        by_rank = itertools.groupby(csv.DictReader(table), lambda row: row["rank"])
        return next((list(rows) for _, rows in by_rank), [])


def details(run: RunFiles) -> Iterator[Block | Timeline]:
    if (run.directory / files.TIMELINE_FILE).exists():
        data = json.loads((run.directory / files.TIMELINE_FILE).read_bytes())
        left_out = len({rank["rank"] for rank in run.result["ranks"]}) - len(data["ranks"])
        yield Timeline("A typical step" + (f" ({left_out:,} more ranks are not drawn)" if left_out else ""), data)
    tables = (operators(run, _ROWS_IN_PAGE), modules(run, _ROWS_IN_PAGE), collectives(run, _ROWS_IN_PAGE))
    yield from (table for table in (*tables, gaps(run, _ROWS_IN_PAGE), live_at_peak(run, _ROWS_IN_PAGE)) if table.rows)


def operators(run: RunFiles, limit: int, *, narrow: bool = False) -> Table:
    """An operator that only calls others is left out, unless it is the one whose FLOPs are known."""
    rows = _first_ranks_rows(run, files.OPERATORS_FILE)
    rows = [row for row in rows if row["flops"] or (not narrow and 2 * float(row["self_us"]) > float(row["device_us"]))]
    wide = [] if narrow else ["GB/s", "calls", "type", "bound"]
    columns = ["operator", "shapes", "time", "TFLOP/s", *wide, "of roof"]
    cells = []
    for row in rows[:limit]:
        name = row["operator"].removeprefix("aten::").lstrip("_").replace("scaled_dot_product_", "")
        line = [name[: 22 if narrow else _CELL_WIDTH], _shapes(row["input_shapes"], 30 if narrow else _CELL_WIDTH)]
        line += [duration_us(row["device_us"]), _number(row["tflops_per_s"])]
        if not narrow:
            line += [_number(row["gb_per_s"]), f"{int(row['calls']):,}"]
            line += [row["dtype"].removeprefix("c10::"), row["bound"] or "-"]
        line.append(f"{float(row['roofline_pct']):.0f}%" if row["roofline_pct"] else "-")
        cells.append(line)
    return Table(columns, cells, _title("Operators, over the whole trace", run, rows))


def modules(run: RunFiles, limit: int) -> Table:
    rows = _first_ranks_rows(run, files.MODULES_FILE)
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    # A container says nothing of what takes the time.
    for row in (row for row in rows if row["class"] != "Sequential"):
        for index, name in enumerate(("forward_us", "backward_us", "calls")):
            # Modules of one class may lie inside each other. Runs of earlier releases lack the outer times.
            totals[row["class"]][index] += float(row.get(f"outer_{name}", row[name]))
    ordered = sorted(totals.items(), key=lambda entry: -entry[1][0] - entry[1][1])
    cells = [
        [name[:_CELL_WIDTH], duration_us(forward), duration_us(backward or ""), f"{calls:,.0f}"]
        for name, (forward, backward, calls) in ordered[:limit]
    ]
    title = _title("Modules with those inside them, over the whole trace", run, rows)
    return Table(["class", "forward", "backward", "calls"], cells, title)


def collectives(run: RunFiles, limit: int) -> Table:
    rows = _first_ranks_rows(run, files.COLLECTIVES_FILE)
    groups = defaultdict(list)
    for row in rows:
        groups[row["collective"] or "unnamed", row["message_bytes"]].append(row)

    def total(members: list[Row], name: str) -> float:
        return sum(float(row[name] or 0) for row in members)

    cells = []
    for (name, message), members in sorted(groups.items(), key=lambda entry: -total(entry[1], "device_us"))[:limit]:
        line = [name[:_CELL_WIDTH], size(int(message)) if message else "-", f"{len(members):,}"]
        waiting = duration_us(total(members, "wait_us")) if any(row["wait_us"] for row in members) else "-"
        bandwidth = _number(total(members, "bus_gb_s") / len(members) or "")
        cells.append([*line, duration_us(total(members, "device_us")), waiting, bandwidth])
    columns = ["collective", "message", "calls", "time", "of it waiting", "bus GB/s"]
    return Table(columns, cells, _title("Collectives", run, rows))


def gaps(run: RunFiles, limit: int) -> Table:
    rows = sorted(run.table(files.GAPS_FILE), key=lambda row: -float(row["length_us"]))[:limit]
    cells = []
    for row in rows:
        functions = " › ".join(filter(None, [row["function"], row["inner_function"]]))[: 3 * _CELL_WIDTH]
        cells.append([row["rank"], row["step"] or "-", duration_us(row["length_us"]), row["cause"], functions])
    return Table(["rank", "step", "length", "cause", "function"], cells, "The longest gaps")


def live_at_peak(run: RunFiles, limit: int) -> Table:
    rows = _first_ranks_rows(run, files.PEAK_FILE)
    cells = [
        [row["module_class"] or "-", row["operator"] or "-", size(int(row["live_bytes"])), row["tensors"] or "-"]
        for row in rows[:limit]
    ]
    return Table(["module", "made by", "size", "tensors"], cells, _title("Alive at the memory's peak", run, rows))


def _title(text: str, run: RunFiles, rows: list[Row]) -> str:
    return f"{text} (rank {rows[0]['rank']})" if rows and len(run.result["ranks"]) > 1 else text


def _shapes(text: str, width: int) -> str:
    text = text[1:-1].replace("],[", " ").replace(",", "×").strip("[]")
    return text if len(text) <= width else text[: width - 1] + "…"


def _number(value: str | float) -> str:
    if value == "":
        return "-"
    return f"{float(value):,.0f}" if float(value) >= 100 else f"{float(value):.3g}" if float(value) >= 0.001 else "0"


def plots(run: RunFiles) -> Iterator[Plot]:
    result = run.result
    if snapshots := result.get("snapshots"):
        if snapshots[0]["actions"]:
            yield Plot("Memory over time", partial(_draw_snapshot, snapshots[0]), 2.8)
        return
    tuning = result.get("tuning") or {}
    if tuning.get("kept") or tuning.get("offered"):
        plain_ms = tuning["plain_step_us"] / 1000
        step_ms = {"plain": plain_ms}
        if tuning["kept"]:
            step_ms["with the kept changes"] = plain_ms / tuning["speedup"]
        if tuning.get("offered"):
            step_ms["with your consent"] = plain_ms / tuning["offered_speedup"]
        yield bars("A step, before and after", "ms", step_ms)
    steps = run.table(files.STEPS_FILE)
    lines = [(f"rank {row['rank']}" + (f", step {row['step']}" if row["step"] else ""), [row]) for row in steps]
    lines = [(name + (f", device {rows[0]['device']}" if rows[0].get("device") else ""), rows) for name, rows in lines]
    if len(lines) > _MAX_BARS:
        lines = [(f"rank {rank}, mean", list(rows)) for rank, rows in itertools.groupby(steps, lambda row: row["rank"])]
    if lines:
        yield Plot("Where the time goes", partial(_draw_steps, lines), 1.5 + 0.25 * min(len(lines), _MAX_BARS))
    operators = [row for row in _first_ranks_rows(run, files.OPERATORS_FILE) if row["flops"] and row["bytes"]]
    if operators and result["peak_tflops"] and result["memory_gb_s"]:
        yield Plot("Roofline: a dot's area is its time", partial(_draw_roofline, operators[:_MAX_DOTS], result), 3.6)
    if memory := run.table(files.MEMORY_FILE):
        title = "Tensor memory over time" + ("" if result["on_device"] else ", of what was allocated while recording")
        yield Plot(title, partial(_draw_memory, memory), 2.8)
    if result["changes"]:
        changes = [change for change in result["changes"] if change["kind"] == "category"]
        lines = [(side, [{change["name"]: change[f"{side}_us"] for change in changes}]) for side in ("baseline", "now")]
        yield Plot("A step against the baseline's", partial(_draw_steps, lines), 2.0)


def _draw_steps(lines: list[tuple[str, list[dict[str, Any]]]], axes: Any) -> None:
    left = [0.0] * len(lines)
    for (name, title), colour in zip(CATEGORIES.items(), _COLOURS, strict=True):
        widths = [sum(float(row[name]) for row in rows) / len(rows) / 1000 for _, rows in lines]
        if any(widths):
            axes.barh(range(len(lines)), widths, 0.75, left, label=title, color=colour, rasterized=len(lines) > 200)
            left = [start + width for start, width in zip(left, widths, strict=True)]
    named = range(0, len(lines), (len(lines) - 1) // _MAX_BARS + 1)
    axes.set_yticks(named, [lines[index][0] for index in named])
    axes.invert_yaxis()
    axes.set(xlabel="time (ms)", xlim=(0, max(left) * 1.02 or 1))


def _draw_roofline(rows: list[dict[str, str]], result: dict[str, Any], axes: Any) -> None:
    from matplotlib.ticker import LogLocator

    axes.set(xscale="log", yscale="log", xlabel="FLOPs for each byte", ylabel="TFLOP/s")
    longest = max(float(row["device_us"]) for row in rows)
    for label, pattern, colour in _KINDS_OF_DOT:
        if chosen := [row for row in rows if re.search(pattern, row["operator"])]:
            rates = [float(row["tflops_per_s"]) for row in chosen]
            areas = [12 + 400 * float(row["device_us"]) / longest for row in chosen]
            axes.scatter(_intensities(chosen), rates, areas, colour, alpha=0.55, linewidths=0)
            # For the legend, whose dots have one size.
            axes.plot([], [], "o", color=colour, alpha=0.55, label=label)
    peak, bandwidth = result["peak_tflops"], result["memory_gb_s"]
    ridge = 1000 * peak / bandwidth
    ends = [min(*_intensities(rows), ridge) / 2, ridge, 2 * max(*_intensities(rows), ridge)]
    roof = f"roof: {bandwidth:,g} GB/s,\n{peak:,g} TFLOP/s in 16 bits"
    axes.plot(ends, [ends[0] * bandwidth / 1000, peak, peak], color="#1c2330", linewidth=1, label=roof)
    name = f"{rows[0]['operator'].removeprefix('aten::')}, {_number(rows[0]['tflops_per_s'])} TFLOP/s"
    place = (_intensities(rows)[0], float(rows[0]["tflops_per_s"]))
    axes.annotate(name, place, (0, -24), textcoords="offset points", ha="center", fontsize="small")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")


def _intensities(rows: list[Row]) -> list[float]:
    return [int(row["flops"]) / int(row["bytes"]) for row in rows]


def _draw_memory(rows: list[dict[str, str]], axes: Any) -> None:
    windows = itertools.groupby(rows, lambda row: (row["rank"], row["window"]))
    for (rank, _), group in itertools.islice(windows, _MAX_LINES):
        points = [(int(row["time_us"]) / 1000, int(row["allocated_bytes"]) / 2**20) for row in group]
        axes.plot(*zip(*points, strict=True), label=f"rank {rank}", linewidth=1)
    axes.set(xlabel="time (ms)", ylabel="allocated (MiB)", ylim=(0, None))


def _draw_snapshot(memory: dict[str, Any], axes: Any) -> None:
    positions = [point[0] for point in memory["curve"]]
    for column, label, colour in ((2, "reserved", "#d5dae2"), (1, "allocated", "#3b6fb6")):
        axes.fill_between(positions, [point[column] / 2**20 for point in memory["curve"]], label=label, color=colour)
    if failure := memory["out_of_memory"]:
        axes.axvline(failure["moment"]["position"], color="#d9622b", label="out of memory")
    axes.set(xlabel="the allocator's actions, in order", ylabel="MiB", ylim=(0, None))
