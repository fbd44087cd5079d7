"""The plots of a warm run."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from runner.display.blocks import Plot, bars
from runner.display.run_files import RunFiles
from runner.stages.warm.result import SHAPES_FILE

_FAILURES = ("failed", "out_of_memory")
_MAX_TICKS = 10


def plots(run: RunFiles) -> Iterator[Plot]:
    if run.result["mode"] == "program":
        if (speedup := run.result["speedup"] or 1) != 1:
            shares = {"plain": 100.0, "under exec": round(100 / speedup)}
            yield bars("The module calls, before and after", "time (% of the plain run's)", shares)
        return
    rows = run.table(SHAPES_FILE)
    networks = run.result["networks"]
    subject = "shapes in the find-db" if run.result["mode"] == "coverage" else "first call by shape"
    for name in networks:
        its_rows = [row for row in rows if row["network"] == name]
        # An empty find-db would give a blank map.
        if any(row["outcome"] != "missing" for row in its_rows) and (axes := _axes_to_draw(its_rows)):
            yield Plot(f"{name}: {subject}", partial(_draw_map, its_rows, axes), 4.4 if axes[0] == "height" else 2.8)
    for name, network in networks.items():
        for axis, buckets in network["buckets"].items():
            title = f"{name}: padding along {axis} against the number of buckets"
            yield Plot(title, partial(_draw_waste, buckets), 2.6)
    timed = {name: counts for name, counts in networks.items() if counts["first_call_s"] and counts["cold_call_s"]}
    if timed and run.result["cache_folders"]:
        cold, warm = (
            ("build and call", "load and call") if run.result["mode"] == "aot" else ("empty cache", "warm cache")
        )
        for name, times in timed.items():
            yield bars(f"{name}: a first call", "seconds", {cold: times["cold_call_s"], warm: times["first_call_s"]})
    elif ran := [row for row in rows if row.get("repeat_call_s")]:
        yield Plot("Each shape's first call against its second, in the same process", partial(_draw_repeats, ran))


def _axes_to_draw(rows: list[dict[str, str]]) -> list[str]:
    """The last two axes that vary, which for an image are its height and width."""
    columns = list(rows[0])
    axes = [axis for axis in columns[1 : columns.index("outcome")] if rows[0][axis]]
    axes.sort(key=lambda axis: len({row[axis] for row in rows}) > 1)
    return ["height", "width"] if {"height", "width"} <= set(axes) else axes[-2:]


def _draw_map(rows: list[dict[str, str]], names: list[str], canvas: Any) -> None:
    import numpy as np
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    down, across = names if len(names) == 2 else ("", names[0])
    ys = {size: at for at, size in enumerate(sorted({int(row.get(down, 0)) for row in rows}))}
    xs = {size: at for at, size in enumerate(sorted({int(row[across]) for row in rows}))}
    times, served = np.full((2, len(ys), len(xs)), np.nan)
    failed = set()
    for row in rows:
        cell = ys[int(row.get(down, 0))], xs[int(row[across])]
        if row["outcome"] in _FAILURES:
            failed.add(cell)
        elif row["first_call_s"]:
            # Of the shapes that share a cell, the slowest is shown.
            times[cell] = np.fmax(times[cell], 1000 * float(row["first_call_s"]))
        elif row["outcome"] != "missing":
            served[cell] = 1
    axes = canvas.add_subplot()
    style = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    axes.imshow(served, cmap=ListedColormap(["#cfe3d4"]), **style)
    keys = [Patch(color="#cfe3d4", label="served, not timed")] if np.isfinite(served).any() else []
    if any(row["outcome"] == "missing" for row in rows):
        keys.append(Patch(facecolor="white", edgecolor="grey", label="missing"))
    if np.isfinite(times).any():
        canvas.colorbar(axes.imshow(times, cmap="viridis", **style), label="ms")
    if failed:
        y, x = zip(*failed, strict=True)
        keys.append(axes.scatter(x, y, marker="x", color="crimson", label="failed", rasterized=len(failed) > 500))
    for sizes, set_ticks in ((xs, axes.set_xticks), (ys if down else {}, axes.set_yticks)):
        shown = list(sizes)[:: len(sizes) // _MAX_TICKS + 1]
        set_ticks([sizes[size] for size in shown], shown)
    axes.set(xlabel=across, ylabel=down)
    if keys:
        axes.legend(handles=keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _draw_repeats(rows: list[dict[str, str]], canvas: Any) -> None:
    axes = canvas.add_subplot()
    repeat, first = ([1000 * float(row[field]) for row in rows] for field in ("repeat_call_s", "first_call_s"))
    axes.scatter(repeat, first, s=12, rasterized=len(rows) > 500, label="a shape")
    axes.axline((0, 0), slope=1, color="grey", linewidth=1, label="equal")
    axes.set(xlabel="second call (ms)", ylabel="first call (ms)")
    axes.legend(frameon=False)


def _draw_waste(buckets: dict[str, Any], canvas: Any) -> None:
    axes = canvas.add_subplot()
    waste = buckets["waste_pct_by_count"]
    axes.plot(range(1, len(waste) + 1), waste, ".-")
    axes.plot(len(buckets["sizes"]), buckets["waste_pct"], "o", color="crimson", label="chosen")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="buckets", ylabel="padding (%)", ylim=(0, None))
    axes.legend(frameon=False)
