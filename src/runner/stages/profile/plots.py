"""The plots of a profile run."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from runner.display.blocks import Plot
from runner.display.run_files import RunFiles
from runner.stages.profile.report_details import first_ranks_rows
from runner.stages.profile.result import MEMORY_FILE, OPERATORS_FILE, STEPS_FILE
from runner.stages.profile.snapshots import plot_snapshots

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
_MAX_BARS = 32
_MAX_LINES = 8
_MAX_DOTS = 300


def plots(run: RunFiles) -> Iterator[Plot]:
    if run.result.get("snapshots"):
        yield from plot_snapshots(run.result["snapshots"])
        return
    steps, memory = run.table(STEPS_FILE), run.table(MEMORY_FILE)
    bars = [(f"rank {row['rank']}" + (f", step {row['step']}" if row["step"] else ""), [row]) for row in steps]
    bars = [(name + (f", device {rows[0]['device']}" if rows[0].get("device") else ""), rows) for name, rows in bars]
    if len(bars) > _MAX_BARS:
        bars = [(f"rank {rank}, mean", list(rows)) for rank, rows in itertools.groupby(steps, lambda row: row["rank"])]
    if bars:
        yield Plot(
            "Where each step's time goes", functools.partial(_draw_steps, bars), 1.5 + 0.25 * min(len(bars), _MAX_BARS)
        )
    operators = [row for row in first_ranks_rows(run, OPERATORS_FILE) if row["flops"] and row["bytes"]][:_MAX_DOTS]
    if operators:
        yield Plot("Roofline: a dot's area is its time", functools.partial(_draw_roofline, operators, run.result), 3.6)
    if memory:
        title = "Tensor memory over time" + (
            "" if run.result["on_device"] else ", of what was allocated while recording"
        )
        yield Plot(title, functools.partial(_draw_memory, memory), 2.8)
    if run.result["changes"]:
        yield Plot("A step against the baseline's", functools.partial(_draw_steps, _against_baseline(run.result)), 2.0)


def _against_baseline(result: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]]]]:
    changes = [change for change in result["changes"] if change["kind"] == "category"]
    return [(side, [{change["name"]: change[f"{side}_us"] for change in changes}]) for side in ("baseline", "now")]


def _draw_steps(bars: list[tuple[str, list[dict[str, Any]]]], canvas: Any) -> None:
    axes = canvas.add_subplot()
    left = [0.0] * len(bars)
    for (name, title), colour in zip(CATEGORIES.items(), _COLOURS, strict=True):
        widths = [sum(float(row[name]) for row in rows) / len(rows) / 1000 for _, rows in bars]
        if any(widths):
            axes.barh(range(len(bars)), widths, 0.75, left, label=title, color=colour, rasterized=len(bars) > 200)
            left = [start + width for start, width in zip(left, widths, strict=True)]
    named = range(0, len(bars), (len(bars) - 1) // _MAX_BARS + 1)
    axes.set_yticks(named, [bars[index][0] for index in named])
    axes.invert_yaxis()
    axes.set(xlabel="ms", xlim=(0, max(left) * 1.02 or 1))
    if any(left):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small")


def _draw_roofline(rows: list[dict[str, str]], result: dict[str, Any], canvas: Any) -> None:
    axes = canvas.add_subplot(xscale="log", yscale="log")
    longest = max(float(row["device_us"]) for row in rows)
    intensities = [int(row["flops"]) / int(row["bytes"]) for row in rows]
    for kind, colour in (("attention|attn", "#d9622b"), ("convolution", "#3b6fb6"), ("mm$", "#3f8f5b")):
        points = [
            (row, intensity)
            for row, intensity in zip(rows, intensities, strict=True)
            if re.search(kind, row["operator"])
        ]
        areas = [12 + 400 * float(row["device_us"]) / longest for row, _ in points]
        if points:
            rates, label = (
                [float(row["tflops_per_s"]) for row, _ in points],
                kind.partition("|")[0].replace("mm$", "matrix product"),
            )
            axes.scatter(
                [intensity for _, intensity in points], rates, areas, colour, alpha=0.55, linewidths=0, label=label
            )
    peak, bandwidth = result["peak_tflops"], result["memory_gb_s"]
    if peak and bandwidth:
        ridge = 1000 * peak / bandwidth
        ends = [min(*intensities, ridge) / 2, ridge, 2 * max(*intensities, ridge)]
        axes.plot(
            ends,
            [ends[0] * bandwidth / 1000, peak, peak],
            color="#1c2330",
            linewidth=1,
            label="the device's 16-bit limit",
        )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.set(xlabel="FLOPs for each byte", ylabel="TFLOP/s")
    legend = axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small")
    for handle in legend.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set_sizes([40])


def _draw_memory(rows: list[dict[str, str]], canvas: Any) -> None:
    axes = canvas.add_subplot()
    for (rank, _), group in itertools.islice(
        itertools.groupby(rows, lambda row: (row["rank"], row["window"])), _MAX_LINES
    ):
        points = [(int(row["time_us"]) / 1000, int(row["allocated_bytes"]) / 2**20) for row in group]
        axes.plot(*zip(*points, strict=True), label=f"rank {rank}", linewidth=1)
    axes.set(xlabel="ms", ylabel="MiB")
    axes.set_ylim(0)
    axes.legend(frameon=False, fontsize="small")
