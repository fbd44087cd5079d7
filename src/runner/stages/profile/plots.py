"""The plots of a profile run."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from runner.display.blocks import Plot
from runner.display.run_files import RunFiles
from runner.stages.profile.result import MEMORY_FILE, STEPS_FILE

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


def plots(run: RunFiles) -> Iterator[Plot]:
    steps, memory = run.table(STEPS_FILE), run.table(MEMORY_FILE)
    bars = [(f"rank {row['rank']}" + (f", step {row['step']}" if row["step"] else ""), [row]) for row in steps]
    if len(bars) > _MAX_BARS:
        bars = [(f"rank {rank}, mean", list(rows)) for rank, rows in itertools.groupby(steps, lambda row: row["rank"])]
    if bars:
        yield Plot(
            "Where each step's time goes", functools.partial(_draw_steps, bars), 1.5 + 0.25 * min(len(bars), _MAX_BARS)
        )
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
