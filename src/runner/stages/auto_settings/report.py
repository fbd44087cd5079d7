"""The summary and plots of an auto-settings run: the best layouts and how to use the first, or a table's errors."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.display.blocks import Answer, Block, Code, Paragraph, Plot, Table, override, short_path
from runner.display.numbers import count, figure, title_of, unit_of
from runner.display.run_files import RunFiles
from runner.formats.tables import column_name
from runner.stages.auto_settings import result as files
from runner.stages.auto_settings.result import MEMORY_PARTS, bound_names

_STAGES_SHOWN = 8
_FIGURES = {"reserved": "reserved_gib", "step": "step_s", "MFU": "mfu_pct"}
_TIME_PARTS = {
    "host_s": "waiting for the host",
    **{f"{kind}_s": f"{kind} traffic" for kind in ("tp", "cp", "ep", "pp", "dp")},
}


def summarise(run: RunFiles) -> Iterator[Block]:
    result = run.result
    if result.get("safe_settings"):
        # All that follows is about the safe layout.
        safe = {name: result[f"safe_{name}"] for name in ("stages", "time")}
        result = {**result, **safe, "framework_settings": result["safe_settings"]}
    if result["errors"]:
        yield from _errors(run)
    else:
        yield from _deployment(result) if _is_serving(run) else _plan(run, result)
    for note in result["notes"]:
        yield Answer(note) if note.startswith("Warning") else Paragraph(note)
    if result["framework_settings"]:
        name = run.config["memory"]["framework"]
        yield Paragraph(f"For {'job=profile_model' if name == 'torch' else name}:")
        yield Code(result["framework_settings"])
    folder = run.directory / (files.SAFE_SETTINGS_FOLDER if result.get("safe_settings") else files.SETTINGS_FOLDER)
    if written := sorted(path.name for path in folder.glob("*")):
        yield Paragraph(f"The settings are in {short_path(folder)}: {', '.join(written)}.")
    if result["calibration"]:
        yield Paragraph("To use the fit:")
        yield Code(shlex.quote(override("memory.calibration", short_path(Path(result["calibration"])))))


def headline(result: dict[str, Any]) -> dict[str, Any]:
    if result["errors"]:
        columns = result["errors"]["columns"]
        return {f"errors.columns.{name}.median_pct": columns[name]["median_pct"] for name in columns}
    best = result["best"] or {}
    names = ["dp", "tp", "pp", "reserved_gib", "step_s", "mfu_pct"]
    if not result["stages"]:
        names = ["devices", "tp", "users", "ttft_ms", "tpot_ms", "output_tok_s"]
    names += [name for name in ("days", "cost", "cost_per_million_tokens") if best.get(name) is not None]
    return {f"best.{name}": best.get(name) for name in names}


def sweep_notes(points: list[RunFiles]) -> Iterator[str]:
    if not all(point.result["calibrated"] for point in points):
        yield "Some points are uncalibrated: no measured runs of their framework on their device stand behind them."


def _is_serving(run: RunFiles) -> bool:
    return bool(run.config["auto_settings"].get("workload") == "serving")


def _deployment(result: dict[str, Any]) -> Iterator[Block]:
    if result["remedies"]:
        yield Answer("Nothing fits within the limits. With each of these, something does:")
        yield Code("\n".join(result["remedies"]))
    if not (best := result["best"]):
        return
    layout = f"{count(best['replicas'], 'replica')} of {_parallelism(best)}"
    yield Answer(f"{count(best['users'], 'user')} at once on {count(best['devices'], 'GPU')}, as {layout}:")
    yield Code(best["command"])
    cost = best["cost_per_million_tokens"]
    yield Answer(
        f"The first token takes {_with_range(best, 'ttft_ms')}, and each further one {_with_range(best, 'tpot_ms')}. "
        f"The ranges are meant to hold four of five runs. Together that is {best['output_tok_s']:,.0f} output tokens "
        f"a second{'' if cost is None else f', and a million of them cost {_amount(cost)}'}."
    )
    sizes = {part.replace("kv_", "KV "): f"{size:.1f}" for part, size in best["memory_gib"].items()}
    yield Table(list(sizes), [list(sizes.values())], "Each GPU's memory, in GiB")
    yield Paragraph(f"The KV cache holds {best['kv_tokens']:,} tokens in all.")


def _parallelism(layout: dict[str, Any]) -> str:
    return ", ".join(f"{name} {layout[name]}" for name in ("tp", "pp", "ep") if name == "tp" or int(layout[name]) > 1)


def _plan(run: RunFiles, result: dict[str, Any]) -> Iterator[Block]:
    first = result["safe"] if result.get("safe_settings") else result["best"] or result["nearest_miss"]
    size = f"{result['parameters'] / 1e9:.4g} billion" if result["parameters"] >= 1e9 else f"{result['parameters']:,}"
    cap = figure("cap_gib", result["cap_gib"])
    margin_pct = 100 * (1 - result["limit_gib"] / result["cap_gib"])
    priced = count(result["layouts_priced"], "layout")
    yield Paragraph(
        f"{size} parameters. Of {priced}, {result['layouts_fitting']:,} fit in {cap} with {margin_pct:.2g}% to spare."
    )
    table = _layout(first, "The recommended layout" if result["best"] else "The nearest miss")
    cells = zip(table.columns, table.rows[0], strict=True)
    choices = ", ".join(f"{name} {cell}" for name, cell in cells if name not in _FIGURES)
    needs = figure("reserved_gib", first["reserved_gib"])
    lead = f"With {run.config['memory']['framework']}, use" if result["best"] else "Nothing fits. The nearest miss is"
    yield Answer(f"{lead} {choices}. It needs {needs} on each device.")
    if result["remedies"]:
        effect = "It may not fit. Each of these leaves enough room" if result["best"] else "Each of these makes it fit"
        yield Answer(f"{effect}, the last only on a device with that much memory:")
        yield Code("\n".join(result["remedies"]))
    yield table
    yield _stages(result, first)
    if result["best"] and first["step_s"]:
        yield from _speed(result, first)
    if result["best"] and first.get("reserved_high_gib"):
        yield from _certainty(run, first)


def _speed(result: dict[str, Any], best: dict[str, Any]) -> Iterator[Block]:
    shares = []
    for seconds, name in sorted(((seconds, name) for name, seconds in result["time"].items()), reverse=True):
        if seconds >= best["step_s"] / 200:
            shares.append(f"{_TIME_PARTS.get(name, title_of(name))} {100 * seconds / best['step_s']:.0f}%")
    # A run that an earlier release stored lacks the fields that are read with `get`.
    rate = best.get("device_tokens_per_s") or best["tokens_per_s"]
    each = f" ({rate:,.0f} for each device)" if rate < best["tokens_per_s"] else ""
    speed = f"{_with_range(best, 'step_s')}, for {best['tokens_per_s']:,.0f} tokens a second{each}"
    yield Answer(f"A step takes {speed}: {', '.join(shares)}.")
    if best.get("days"):
        low, high = (best[name] / best["step_s"] for name in bound_names("step_s"))
        days, cost = best["days"], best["cost"]
        text = f"The training takes {_days(days)} ({_days(days * low)} to {_days(days * high)})"
        if cost is not None:
            text += f" and costs {_amount(cost)} ({_amount(cost * low)} to {_amount(cost * high)})"
        yield Paragraph(f"{text}.")


def _certainty(run: RunFiles, best: dict[str, Any]) -> Iterator[Block]:
    result = run.result
    text = f"It reserves {_with_range(best, 'reserved_gib')}. The ranges are meant to hold four of five runs."
    if result.get("safe_settings"):
        saved_pct = 100 * (1 - result["best"]["step_s"] / best["step_s"])
        text += f" The first layout in {files.LAYOUTS_FILE} would take {saved_pct:.1f}% less time, at a higher risk."
    elif result["layouts_tied"] > 1:
        text += f" The first {result['layouts_tied']:,} layouts in {files.LAYOUTS_FILE} are too close to tell apart."
    yield Paragraph(text)
    if (safe := result["safe"]) and not result.get("safe_settings"):
        cap = figure("cap_gib", result["cap_gib"])
        folder = short_path(run.directory / files.SAFE_SETTINGS_FOLDER)
        yield Paragraph(f"That range passes the cap of {cap}, so we recommend this safe layout, from {folder}:")
        yield _layout(safe, "")


def _with_range(layout: dict[str, Any], name: str) -> str:
    low, high = (layout.get(bound) for bound in bound_names(name))
    return figure(name, layout[name]) + (f" ({figure(name, low)} to {figure(name, high)})" if high else "")


def _days(days: float) -> str:
    return f"{_amount(days)} days" if days >= 2 else figure("time_s", days * 86400)


def _amount(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 100 else f"{number:.3g}"


def _layout(layout: dict[str, Any], title: str) -> Table:
    cells = {}
    for name in ("dp", "tp", "pp", "vpp", "cp", "ep", "expert_tp", "mbs", "zero"):
        if name in ("dp", "mbs") or layout.get(name, 1) != 1:
            cells["etp" if name == "expert_tp" else name] = str(layout[name])
    if "tp" in cells and not layout["sp"]:
        cells["tp"] += " no sp"
    if len(set(layout["stage_layers"])) > 1:
        cells["pp"] += " uneven"
    if "zero" in cells and layout.get("offload", "none") != "none":
        cells["zero"] += f", {layout['offload']} on host"
    cells["recompute"] = "modules" if layout.get("recomputed_modules") else layout["recompute"]
    if layout["recompute"] == "partial":
        cells["recompute"] = f"up to {max(layout['recompute_layers'])}"
    for column, name in _FIGURES.items():
        cells[column] = figure(name, layout[name])
    return Table(list(cells), [list(cells.values())], title)


def _stages(result: dict[str, Any], layout: dict[str, Any]) -> Table:
    stages = result["stages"]
    unit, scale = ("GiB", 1) if layout["reserved_gib"] >= 1 else ("MiB", 1024)
    rows = [
        [str(index), str(layout["stage_layers"][index]), str(layout["recompute_layers"][index])]
        + [f"{stage[f'{part}_gib'] * scale:.1f}" for part in (*MEMORY_PARTS, "reserved")]
        for index, stage in enumerate(stages)
        if min(index, len(stages) - 1 - index) < _STAGES_SHOWN / 2
    ]
    columns = ["stage", "layers", "recomp", "weights", "grads", "optim", "activ", "logits", "buffer", "reserved"]
    which = "Its stages" if len(rows) == len(stages) else "Its first and last stages"
    return Table(columns, rows, f"{which} at their peaks, in {unit}")


def _errors(run: RunFiles) -> Iterator[Block]:
    result, errors = run.result, run.result["errors"]
    where = short_path(run.directory / files.PREDICTIONS_FILE)
    if run.config["auto_settings"]["task"] == "measure":
        yield Paragraph(f"{count(errors['runs'], 'training step')} of different sizes were timed: {where}")
    else:
        fitting = result["layouts_fitting"]
        yield Answer(f"{fitting:,} of {count(errors['runs'], 'row')} are predicted to fit: {where}")
    rows = []
    for name, off in errors["columns"].items():
        spread = [f"{off[kind]:.1f}%" for kind in ("median_pct", "p90_pct", "worst_pct")]
        rows.append([title_of(name), f"{off['runs']:,.0f}", *spread, figure("in_range_pct", off.get("in_range_pct"))])
    if rows:
        yield Table(["error in", "runs", "median", "p90", "worst", "in range"], rows)
    if errors["fits_right_pct"] is not None:
        missed = errors["oom_called_fit_pct"]
        also = "" if missed is None else f"; {missed:.1f}% of those that ran out of memory were called a fit"
        if wrong := errors.get("fit_called_oom_pct"):
            also += f"; {wrong:.1f}% of those that ran were called out of memory"
        yield Paragraph(f"Fits or not is right for {errors['fits_right_pct']:.1f}% of the runs{also}.")
    if errors["regret_mean_pct"] is not None:
        lost = f"{errors['regret_median_pct']:.1f}% (median) and {errors['regret_mean_pct']:.1f}% (mean)"
        yield Paragraph(f"Taking the predicted best in place of the measured best loses {lost} of the throughput.")


def plots(run: RunFiles) -> Iterator[Plot]:
    result = run.result
    if result["stages"]:
        yield Plot("Memory by stage against the cap", functools.partial(_draw_stages, result))
    layouts, predictions = run.table(files.LAYOUTS_FILE), run.table(files.PREDICTIONS_FILE)
    if layouts and _is_serving(run):
        yield Plot("Speed for one user against the total", functools.partial(_draw_curves, layouts, result["best"]))
    elif layouts and layouts[0]["step_s"]:
        yield Plot("Speed against memory", functools.partial(_draw_layouts, layouts, result["limit_gib"]), 3.6)
    if predictions and result["errors"]["columns"]:
        rows = [{column_name(title): cell for title, cell in row.items()} for row in predictions]
        columns = list(result["errors"]["columns"])
        yield Plot("Predicted against measured", functools.partial(_draw_errors, rows, columns), panels=len(columns))


def _draw_stages(result: dict[str, Any], axes: Any) -> None:
    stages = result.get("safe_stages") or result["stages"]
    bottom = [0.0] * len(stages)
    layers = {part: [stage[f"{part}_gib"] for stage in stages] for part in MEMORY_PARTS}
    layers["allocator's slack"] = [stage["reserved_gib"] - stage["allocated_gib"] for stage in stages]
    for index, (part, heights) in enumerate(layers.items()):
        if any(heights):
            colour = f"C{index}" if part in MEMORY_PARTS else "#d5dae2"
            axes.bar(range(len(stages)), heights, 0.7, bottom, label=part, color=colour)
            bottom = [low + height for low, height in zip(bottom, heights, strict=True)]
    axes.axhline(result["cap_gib"], color="black", linewidth=1, label="cap")
    axes.axhline(result["limit_gib"], color="black", linewidth=1, linestyle="--", label="cap less the margin")
    ticks = range(0, len(stages), len(stages) // 17 + 1)
    axes.set(xlabel="pipeline stage", ylabel="memory (GiB)", xticks=ticks, xlim=(-1, len(stages)))


def _draw_layouts(rows: list[dict[str, str]], limit_gib: float, axes: Any) -> None:
    def scatter(label: str, members: list[dict[str, str]], **style: Any) -> None:
        if members:
            memory = [float(row["reserved_gib"]) for row in members]
            speed = [float(row["tokens_per_s"]) for row in members]
            axes.scatter(memory, speed, label=label, rasterized=len(members) > 300, **style)

    # Layouts far over the limit would squeeze the others into a corner.
    near = [row for row in rows if float(row["reserved_gib"]) <= 2 * max(limit_gib, float(rows[0]["reserved_gib"]))]
    scatter("does not fit", [row for row in near if row["fits"] != "true"], color="#c4cad3", s=8)
    scatter("fits", [row for row in near if row["fits"] == "true"], color="C0", s=8)
    scatter("best" if rows[0]["fits"] == "true" else "nearest miss", rows[:1], color="crimson", marker="*", s=120)
    axes.axvline(limit_gib, color="black", linewidth=1, linestyle="--")
    axes.set(xlabel="reserved on the worst stage (GiB)", ylabel="tokens a second")
    axes.yaxis.set_major_formatter("{x:,.0f}")


def _draw_curves(rows: list[dict[str, str]], best: dict[str, Any], axes: Any) -> None:
    curves = defaultdict(list)
    for row in rows:
        if row["pp"] in ("1", str(best["pp"])):
            each_gpu = float(row["output_tok_s"]) / int(row["devices"])
            curves[_parallelism(row)].append((1e3 / float(row["tpot_ms"]), each_gpu))
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
    axes.plot(1e3 / best["tpot_ms"], best["output_tok_s"] / best["devices"], "r*", markersize=12, label="the plan")
    axes.set(xlabel="tokens a second for one user", ylabel="tokens a second for each GPU")


def _draw_errors(rows: list[dict[str, str]], columns: list[str], *panels: Any) -> None:
    for column, axes in zip(columns, panels, strict=True):
        cells = [(row[column].replace(",", "."), row[f"pred_{column}"]) for row in rows if row[f"pred_{column}"]]
        points = [(float(truth), float(said)) for truth, said in cells if truth.replace(".", "", 1).isdecimal()]
        axes.scatter([x for x, _ in points], [y for _, y in points], s=8, rasterized=len(points) > 300)
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        unit = unit_of(column).replace("gib", "GiB")
        axes.set(title=title_of(column) + (f" ({unit})" if unit else ""), xlabel="measured", ylabel="predicted")
