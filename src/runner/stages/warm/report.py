"""The summary and plots of a warm run: what got faster, how to use it, and what is still not covered."""

import dataclasses
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from runner.display.blocks import Answer, Block, Code, Paragraph, Plot, Table, bars
from runner.display.numbers import count, duration, figure, percent
from runner.display.run_files import RunFiles
from runner.stages.warm import report_exec
from runner.stages.warm.report_exec import exec_line, replay_to_warm
from runner.stages.warm.result import SHAPES_FILE, with_all_fields
from runner.stages.warm.settings import CompileSettings

# Below this, the difference between two timings of a few calls is noise.
_CLEARLY_FASTER = 1.1
# The networks' table shows those that any network has a value for.
_TITLES = {
    "shapes_cached": "cached",
    "shapes_failed": "failed",
    "cold_call_s": "cold call",
    "first_call_s": "warm call",
    "engine": "engine",
    "speedup": "vs eager",
}
_FAILURES = ("failed", "out_of_memory")
_MAX_TICKS = 10


def summarise(run: RunFiles) -> Iterator[Block]:
    run = dataclasses.replace(run, result=with_all_fields(run.result))
    result = run.result
    if result["mode"] == "record":
        yield from report_exec.recorded(run)
        return
    if result["mode"] == "program":
        yield from report_exec.program_summary(run)
        return
    yield from report_exec.exec_forecast(run)
    if result["networks"]:
        yield _networks_table(result)
    yield from report_exec.engine_outcomes(result)
    if result["conv_problems"]:
        cached = result["conv_problems_cached"]
        held = "" if cached is None else f", and MIOpen's find-db holds {cached:,} of them"
        yield Paragraph(f"The plan has {count(result['conv_problems'], 'convolution problem')}{held}.")
    yield from map(Paragraph, result["notes"])
    if result["first_call_s"] is not None:
        speedup = {"aot": _package_speedup, "compile": _compile_speedup, "eager": _eager_speedup}[result["mode"]]
        yield from speedup(run, duration(result["first_call_s"]), duration(result["cold_call_s"]))
    yield from report_exec.usage(run)
    yield from _coverage(run)
    yield from report_exec.misses(run)


def headline(result: dict[str, Any]) -> dict[str, Any]:
    """The main results by their path in result.json."""
    result = with_all_fields(result)
    if result["mode"] == "record":
        return {"calls_recorded": result["calls_recorded"]}
    figures = {name: result[name] for name in ("shapes_warmed", "shapes_cached", "calls_covered_pct")}
    if result["mode"] == "program":
        steady = (result["program"] or {}).get("steady_speedup")
        return {**figures, "speedup": result["speedup"], "program.steady_speedup": steady}
    if result["planned_covered_pct"] is not None:
        planned = ("shapes_planned", "conv_problems", "planned_covered_pct", "planned_padding_pct")
        figures.update({name: result[name] for name in planned})
    if result["exec_covered_pct"] is not None:
        figures.update({name: result[name] for name in ("exec_covered_pct", "exec_padding_pct")})
    figures.update({f"coverage_pct.{name}": share for name, share in result["coverage_pct"].items()})
    return {**figures, "first_call_s": result["first_call_s"]}


def sweep_notes(points: list[RunFiles]) -> Iterator[str]:
    results = [point.result for point in points]
    steps = {point.config["shape_grid"]["step"] for point in points if point.result["mode"] == "aot"}
    if len(steps) > 1:
        yield "In aot mode one package serves every step, so the step changes neither the build nor the coverage."
    if any(result["shapes_cached"] for result in results):
        yield "Cached shapes were there before the point ran, and cost less. warm.fresh=true starts each point empty."
    if not all(network["receives"] for point in points for network in point.config["model"]["networks"].values()):
        yield "Where a network does not say what it `receives`, coverage is of the point's own plan: compare shapes."
    if not any(result["persistent"] or result["mode"] in ("coverage", "record") for result in results):
        yield "No point left anything that made a fresh process faster."


def _networks_table(result: dict[str, Any]) -> Table:
    networks = result["networks"]
    done = "cached" if result["mode"] == "coverage" else "warmed"
    shown = [key for key in _TITLES if _TITLES[key] != done and any(counts[key] for counts in networks.values())]
    rows = []
    for name, counts in networks.items():
        shapes = f"{counts['shapes_' + done]:,} of {counts['shapes_planned']:,}"
        figures = [_figure(key, counts[key]) for key in shown]
        rows.append([name, shapes, percent(result["coverage_pct"][name]), *figures])
    return Table(["network", done, "coverage", *(_TITLES[key] for key in shown)], rows)


def _figure(field: str, value: Any) -> str:
    return f"{value:.1f}×" if field == "speedup" and value is not None else figure(field, value)


def _package_speedup(run: RunFiles, first: str, cold: str) -> Iterator[Block]:
    result = run.result
    if not result["persistent"]:
        yield Answer(f"No speed-up: a fresh process took {first} to load and call, and building took {cold}.")
        return
    built = {name: network for name, network in result["networks"].items() if network["speedup"]}
    slow = [name for name, network in built.items() if network["speedup"] < _CLEARLY_FASTER]
    text = f"A fresh process loads and calls the compiled code in {first}, where building it took {cold}."
    if len(slow) == len(built):
        text = f"No speed-up over eager was seen. {text}"
    for name in slow:
        text += f" In steady calls, {name} runs at {built[name]['speedup']:.2f}× eager's speed."
    if slow and not run.config["warm"].get("engines"):
        text += " With warm.engines=[inductor,onnxruntime,openvino] the fastest is kept, and that may be eager."
    yield Answer(f"{text} To use it, in eval mode and under torch.inference_mode():")
    calls = [f"{name.replace('-', '_')} = runner.load({result['cache_dir']!r}, module, {name!r})" for name in built]
    yield Code("\n".join(["import runner", *calls]))
    classes = ", ".join(dict.fromkeys(network["class_name"].rpartition(".")[2] for network in built.values()))
    text = f"A package serves only code that builds the same module ({classes}), through runner.load or exec."
    if application := run.config["model"]["application"]:
        text += f" Unchanged {application} does not use it. What helps it is MIOpen's caches, with device=rocm."
    yield Paragraph(text)


def _eager_speedup(run: RunFiles, first: str, cold: str) -> Iterator[Block]:
    result = run.result
    times = f"A first call in a fresh process takes {first} with the cache, and {cold} without it."
    if not result["cache_folders"]:
        text = f"No speed-up: on {result['backend']} nothing from an eager pass outlives the process"
        yield Answer(f"{text}, and a fresh one took {first} for its first call. warm.mode=aot builds what lasts.")
    elif not result["persistent"]:
        yield Answer(f"No speed-up was seen. {times}")
    else:
        if result["exec_covered_pct"]:
            # The summary began with the line to copy.
            yield Answer(f"{times} In a container, mount:")
        else:
            yield Answer(f"{times} Start your program with:")
            yield exec_line(run)
            yield Paragraph("In a container, mount:")
        mounts = []
        for folder in result["cache_folders"]:
            # MIOpen's own folders are under the home folder, which in a container is root's.
            inside = folder if folder in result["cache_variables"].values() else Path("/root", *Path(folder).parts[-2:])
            mounts += ["-v", f"{folder}:{inside}"]
        yield Code(shlex.join(mounts))


def _compile_speedup(run: RunFiles, first: str, cold: str) -> Iterator[Block]:
    result = run.result
    settings = CompileSettings(**run.config["warm"]["compile"])
    graphs = ", ".join(f"{name} {counts['graphs']}" for name, counts in result["networks"].items() if counts["graphs"])
    yield Paragraph(f"Graphs in one process, against Dynamo's limit of {settings.recompile_limit}: {graphs}.")
    if not result["persistent"]:
        yield Answer(f"No speed-up was seen: a first result took {first} in a fresh process, and {cold} before.")
        return
    yield Answer(f"A fresh process has its first result in {first}, where it took {cold}. Start it with:")
    yield exec_line(run)
    yield Paragraph("That sets:")
    yield Code("\n".join(f"export {name}={shlex.quote(value)}" for name, value in result["cache_variables"].items()))
    yield Paragraph(f"It must use as many threads, and call this in eval mode under torch.{settings.grad_mode}():")
    lines = [f"torch._dynamo.config.{name} = {value!r}" for name, value in settings.dynamo_config().items()]
    arguments = [f"{name}={value!r}" for name, value in settings.arguments().items()]
    yield Code("\n".join([*lines, f"torch.compile({', '.join(['module', *arguments])})"]))


def _coverage(run: RunFiles) -> Iterator[Block]:
    result = run.result
    model = run.config["model"]
    receiving = {name for name, network in model["networks"].items() if network.get("receives")}
    described = {name: counts for name, counts in result["networks"].items() if name in receiving}
    if not described:
        return
    shares = [f"{name} {its['shapes_covered']:,} of {its['shapes_possible']:,}" for name, its in described.items()]
    application = model["application"] or "the application"
    if result["exec_covered_pct"] is not None:
        # More shapes would close the gap too, but a large find-db makes MIOpen slow.
        yield Paragraph(f"Warm without exec, of the shapes that {application} can send: {', '.join(shares)}.")
        return
    text = f"Coverage of the shapes that {application} can send: {', '.join(shares)}."
    whole_grid = not run.config["shape_grid"]["file"] and run.config["warm"]["shards"] == 1
    has_gap = any(network["shapes_covered"] < network["shapes_possible"] for network in described.values())
    if has_gap and whole_grid and model["full_grid"] and result["persistent"]:
        yield Paragraph(f"{text} To close the gap:")
        yield replay_to_warm(run, f"shape_grid={model['full_grid']}")
    else:
        yield Paragraph(text)


def plots(run: RunFiles) -> Iterator[Plot]:
    result = with_all_fields(run.result)
    if result["mode"] == "program":
        if (speedup := result["speedup"] or 1) != 1:
            shares = {"plain": 100.0, "under exec": round(100 / speedup)}
            yield bars("The module calls, before and after", "time (% of the plain run's)", shares)
        return
    rows = run.table(SHAPES_FILE)
    networks = result["networks"]
    subject = "shapes in the find-db" if result["mode"] == "coverage" else "first call by shape"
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
    if timed and result["cache_folders"]:
        cold, warm = ("build and call", "load and call") if result["mode"] == "aot" else ("empty cache", "warm cache")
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


def _draw_map(rows: list[dict[str, str]], names: list[str], axes: Any) -> None:
    import numpy as np
    from matplotlib.colors import ListedColormap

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
    style = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    axes.imshow(served, cmap=ListedColormap(["#cfe3d4"]), **style)
    # The two empty plots are for the legend.
    if np.isfinite(served).any():
        axes.plot([], [], "s", color="#cfe3d4", label="served, not timed")
    if any(row["outcome"] == "missing" for row in rows):
        axes.plot([], [], "s", color="white", markeredgecolor="grey", label="missing")
    if np.isfinite(times).any():
        axes.figure.colorbar(axes.imshow(times, cmap="viridis", **style), label="ms")
    if failed:
        y, x = zip(*failed, strict=True)
        axes.scatter(x, y, marker="x", color="crimson", label="failed", rasterized=len(failed) > 500)
    for sizes, set_ticks in ((xs, axes.set_xticks), (ys if down else {}, axes.set_yticks)):
        shown = list(sizes)[:: len(sizes) // _MAX_TICKS + 1]
        set_ticks([sizes[size] for size in shown], shown)
    axes.set(xlabel=across, ylabel=down)


def _draw_repeats(rows: list[dict[str, str]], axes: Any) -> None:
    repeat, first = ([1000 * float(row[field]) for row in rows] for field in ("repeat_call_s", "first_call_s"))
    axes.scatter(repeat, first, s=12, rasterized=len(rows) > 500, label="a shape")
    axes.axline((0, 0), slope=1, color="grey", linewidth=1, label="equal")
    axes.set(xlabel="second call (ms)", ylabel="first call (ms)")


def _draw_waste(buckets: dict[str, Any], axes: Any) -> None:
    waste = buckets["waste_pct_by_count"]
    axes.plot(range(1, len(waste) + 1), waste, ".-")
    axes.plot(len(buckets["sizes"]), buckets["waste_pct"], "o", color="crimson", label="chosen")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="buckets", ylabel="padding (%)", ylim=(0, None))
