"""The summary of a profile run: what limits the step, what `tune_training` found, or what a memory snapshot holds."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.display.blocks import Answer, Block, Code, Heading, Paragraph, Table, exec_command, short_path
from runner.display.numbers import count, duration, duration_us, figure, size
from runner.display.run_files import RunFiles
from runner.file_protection.journal import KEPT_FOLDER
from runner.file_protection.put_back import first_doubts
from runner.formats.consent import ASSUMPTIONS
from runner.formats.tuning_file import ALLOWED_IN_VERSION_1
from runner.stages.profile import report_details
from runner.stages.profile.report_details import CATEGORIES, details, plots
from runner.stages.profile.result import KERNELS_FILE

__all__ = ["details", "headline", "plots", "summarise", "sweep_notes"]

_RANKS_SHOWN = 16
_NAMES_SHOWN = 5
_NAME_WIDTH = 48
_BUSY_PCT = 20
_PARTS_OF_SPAN = ("compute_us", "exposed_comm_us", "exposed_copy_us", "idle_us")
_LINES_SHOWN = 8
_LINE_WIDTH = 56
_UNUSED_MEMORY = {
    "empty_segments": "empty segments, kept for reuse; empty_cache() gives them back",
    "between_tensors": "gaps in segments that hold tensors (fragmentation)",
    "awaiting_stream": "freed tensors that another stream still uses",
    "rounding": "sizes rounded up to 512 bytes",
}


def summarise(run: RunFiles) -> Iterator[Block]:
    result = run.result
    if result.get("snapshots"):
        yield from _summarise_snapshots(result["snapshots"])
        return
    if result.get("tuning"):
        yield from _summarise_tuning(run)
        yield from _about_files(run)
        return
    yield from _step_time(result)
    for finding in result["findings"]:
        kind = Answer if finding is result["findings"][0] else Paragraph
        yield kind(f"{finding['evidence']}: {finding['advice']}.")
    # Runs of the first release lack the newer fields.
    if result["cut_off"]:
        yield Answer("A trace is cut off, so the figures are of what survives, and nothing is concluded from them.")
    elif result.get("kernels_missing"):
        yield Answer("Warning: kernels are missing from the trace, so nothing is concluded from it.")
    elif not result["findings"]:
        compute = _share(result["mean_step"]["compute_us"], result["mean_step"]["step_us"])
        yield Answer(f"No finding: compute is {compute} of the time, and nothing else takes a large share.")
    whole = result["mean_step"]["step_us"]
    titles = {**CATEGORIES, "optimizer_us": "(of all this, the optimizer)"}
    times = {title: result["mean_step"][name] for name, title in titles.items()}
    rows = [[title, duration_us(time), _share(time, whole)] for title, time in times.items() if time]
    what = "The mean recorded step" if result["ranks"][0]["steps"] else "The trace, which marks no steps"
    yield Table(["", "time", "share"], rows, what + ("" if result["on_device"] else ", from host events"))
    if result["changes"]:
        yield _changes(result)
        yield _ranks(result)
    else:
        yield from _largest(run)
        tables = [report_details.operators(run, _NAMES_SHOWN, narrow=True), report_details.modules(run, _NAMES_SHOWN)]
        tables += [report_details.collectives(run, 3), report_details.live_at_peak(run, 3)]
        yield Heading("Over the whole trace")
        yield from (table for table in (_ranks(result), *tables) if table.rows)
    if result.get("mfu_pct"):
        yield Paragraph(
            f"MFU is {figure('mfu_pct', result['mfu_pct'])}: the FLOPs of matrix products, attention and convolutions, "
            f"against a 16-bit peak of {result['peak_tflops']:,g} TFLOP/s."
        )
    if result["peak_memory_gib"]:
        text = f"Peak tensor memory: {figure('peak_memory_gib', result['peak_memory_gib'])}"
        if predicted := run.config["profile"]["predicted_memory_gib"]:
            off = 100 * (predicted / result["peak_memory_gib"] - 1)
            text += f" measured, {figure('predicted_gib', predicted)} predicted ({off:+.1f}%)"
        yield Paragraph(f"{text}.")
    yield from map(Paragraph, result["notes"])
    if (overhead := result.get("overhead_pct")) is not None:
        is_noise = whole <= (result.get("step_high_us") or 0) or overhead < 0
        amount = "less than the steps vary" if is_noise else f"{overhead:+.0f}%"
        yield Paragraph(f"The profiler's overhead is {amount}.")
    yield from _about_files(run)
    if not run.config["profile"]["traces"]:
        yield Paragraph(f"Perfetto opens the traces in {short_path(Path(result['traces']))}")


def _step_time(result: dict[str, Any]) -> Iterator[Block]:
    if result.get("step_us"):
        low, high = duration_us(result["step_low_us"]), duration_us(result["step_high_us"])
        text = f"A step takes {duration_us(result['step_us'])} (90% interval: {low} to {high}), over "
        text += f"{result['steps_timed']} steps without the profiler."
        if result["period_steps"] > 1:
            text += f" One step in {result['period_steps']} is slow."
        recorded = result["mean_step"]["step_us"]
        if result["overhead_pct"] is None and not 0.9 * result["step_low_us"] < recorded < 1.1 * result["step_high_us"]:
            took = duration_us(recorded)
            text += f" The recorded steps are not typical: they took {took}. Raise profiler.wait and .active."
        if result["disturbed_pct"] >= _BUSY_PCT:
            text += f" The machine was busy, which may account for up to {result['disturbed_pct']:.0f}% of that time."
        yield Answer(text)
    if (change := result["regression_pct"]) is None:
        return
    low_pct = result.get("regression_low_pct")
    high_pct = result.get("regression_high_pct")
    if low_pct is None or high_pct is None:
        yield Answer(f"Against the baseline: {change:+.1f}% a step.")
    elif low_pct <= 0 <= high_pct:
        yield Answer(f"Against the baseline: no measurable change (between {low_pct:+.0f}% and {high_pct:+.0f}%).")
    else:
        yield Answer(f"Against the baseline: {change:+.1f}% a step (between {low_pct:+.0f}% and {high_pct:+.0f}%).")


def _about_files(run: RunFiles) -> Iterator[Block]:
    result, sentences = run.result, []
    if result.get("stopped_at_step") and not result.get("tuning"):
        sentences.append(f"The script was stopped at step {result['stopped_at_step']:,}.")
    has_changed = any(result.get(name) for name in ("files_moved", "files_put_back", "files_dropped"))
    if has_changed and result.get("file_doubts") == []:
        sentences.append("Your files are as they were before.")
    if dropped := result.get("files_dropped"):
        sentences.append(f"The run's directory could not take {count(dropped, 'file')} that the script wrote.")
    if moved := result.get("files_moved"):
        kept = short_path(run.directory / KEPT_FOLDER)
        sentences.append(f"{count(moved, 'file')} that the script wrote went to {kept}")
    if sentences:
        yield Paragraph(" ".join(sentences))
    for doubt in first_doubts(result.get("file_doubts") or []):
        yield Paragraph(f"Warning: {doubt}")


def headline(result: dict[str, Any]) -> dict[str, Any]:
    if result.get("snapshots"):
        return {name: result[name] for name in ("peak_memory_gib", "peak_reserved_gib")}
    return {
        **({"tuning.speedup": result["tuning"]["speedup"]} if result.get("tuning") else {}),
        **({"step_us": result["step_us"]} if result.get("step_us") else {}),
        "mean_step.step_us": result["mean_step"]["step_us"],
        "peak_memory_gib": result["peak_memory_gib"],
        "mfu_pct": result.get("mfu_pct"),
        "limit": result["findings"][0]["kind"] if result["findings"] else None,
    }


def sweep_notes(points: list[RunFiles]) -> Iterator[str]:
    names = ("mbs", "microbatches", "seq_len", "nproc")
    sizes = {tuple(point.config["profile"][name] for name in names) for point in points}
    if len(sizes) > 1:
        yield "The points do different amounts of work in a step, so the shortest step need not train fastest."


def _ranks(result: dict[str, Any]) -> Table:
    rows = []
    for index, rank in enumerate(result["ranks"]):
        if index < _RANKS_SHOWN or rank["rank"] == result["straggler"]:
            name = str(rank["rank"]) + (f", device {rank['device']}" if rank.get("device") else "")
            times = [duration_us(rank["step_us"]), duration_us(rank["span_us"])]
            shares = [_share(rank[part], rank["span_us"]) for part in _PARTS_OF_SPAN]
            rows.append([name, str(rank["steps"]), *times, *shares, figure("overlap_pct", rank["overlap_pct"])])
    some = f" ({len(rows)} of {result['world_size']})" if len(rows) < result["world_size"] else ""
    title = f"Ranks{some}: comm and copy are what compute does not hide"
    return Table(["rank", "steps", "step", "span", "compute", "comm", "copy", "idle", "overlap"], rows, title)


def _largest(run: RunFiles) -> Iterator[Table]:
    overall = [row for row in run.table(KERNELS_FILE) if row["rank"] == "all"]
    for kind, time in (("kernel", "time"), ("operator", "self time")):
        largest = [row for row in overall if row["kind"] == kind][:_NAMES_SHOWN]
        rows = [[_short(row["name"]), duration_us(row["step_us"]), _calls(float(row["step_calls"]))] for row in largest]
        if rows:
            yield Table([kind, time, "calls"], rows, f"The largest {kind}s in it")


def _changes(result: dict[str, Any]) -> Table:
    titles = {"step_us": "step", **CATEGORIES, "optimizer_us": "optimizer"}
    rows = []
    for change in result["changes"]:
        title = titles.get(change["name"]) if change["kind"] == "category" else _short(change["name"])[:40]
        before = change["baseline_us"]
        now = change["now_us"]
        if title is not None and (before or now):
            sign = "+" if now >= before else "-"
            rows.append([title, duration_us(before), duration_us(now), sign + duration_us(abs(now - before))])
    return Table(["", "baseline", "now", "change"], rows, "The recorded steps against the baseline's")


def _short(name: str) -> str:
    name = name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 1] + "…"


def _share(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "-"


def _calls(mean: float) -> str:
    """Something that only some steps call must not read as never called."""
    return f"{mean:,.0f}" if mean >= 10 else f"{mean:.2g}"


def _summarise_tuning(run: RunFiles) -> Iterator[Block]:
    tuning = run.result["tuning"]
    plain = duration_us(tuning["plain_step_us"])
    tried = [trial for trial in tuning["trials"] if trial["outcome"] != "not tried" or trial["speedup"]]
    untried = [trial for trial in tuning["trials"] if trial not in tried]
    if tuning["kept"]:
        tuned = duration_us(tuning["tuned_step_us"])
        yield Answer(
            f"With {', '.join(tuning['kept'])}, a step takes {tuned} in place of {plain}: "
            f"{tuning['speedup']:.2f}× as fast (90% interval: {_speed(tuning)[1]}). Train with:"
        )
        # An earlier release kept changes that need consent now. Its results have no `offered`.
        allowed = run.config["profile"]["allow"] if "offered" in tuning else ALLOWED_IN_VERSION_1
        yield from _how_to_apply(run, [name for name in tuning["kept"] if name in ASSUMPTIONS and name not in allowed])
    elif tuning.get("offered"):
        yield Answer(f"Nothing was kept: a step takes {plain}, and it gets faster only with your consent.")
    elif any(trial["speedup"] for trial in tried):
        yield Answer(f"Nothing was kept: a step takes {plain}, and no change that was tried was measurably faster.")
    else:
        yield Answer(f"Nothing was kept: a step takes {plain}, and no change was measured.")
    if tuning.get("offered"):
        speedup, interval = _speed(tuning, "offered_speedup")
        yield Answer(
            f"With your consent to {', '.join(tuning['offered'])}, a step is {speedup} as fast as the plain script's "
            f"(90% interval: {interval}). The job has checked only the first steps:"
        )
        yield from _how_to_apply(run, tuning.get("allow", tuning["offered"]))
    if tried:
        rows = [[trial["change"], trial["outcome"], *_speed(trial)] for trial in tried]
        yield Table(["change", "outcome", "speed-up", "90% interval"], rows, "Each on top of the faster ones before it")
    for trial in tried:
        if text := _about_trial(trial, tuning.get("offered", [])):
            yield Paragraph(f"{trial['change']}: {text}.")
    if accepted := [trial for trial in tried if trial["outcome"] in ("kept", "offered")]:
        yield Paragraph("You can also make these changes in your source, where nothing checks them:")
        edits = [f"# {trial.get('place') or 'your script'}: {trial['change']}\n{trial['source']}" for trial in accepted]
        yield Code("\n".join(edits))
    if untried:
        yield Table(["not tried", "why"], [[trial["change"], _about_trial(trial, [])] for trial in untried])
    for finding in run.result["findings"]:
        yield Paragraph(f"In the profile, {finding['evidence']}.")
    yield Paragraph(f"The script was started {count(tuning['starts'], 'time')}.")


def _how_to_apply(run: RunFiles, allow: list[str]) -> Iterator[Block]:
    options = ["--tuning", short_path(run.directory)]
    if allow:
        options += ["--allow", ",".join(allow)]
    yield exec_command(options, _command(run.config["profile"]))
    for name in allow:
        yield Paragraph(f"{name} assumes that {ASSUMPTIONS[name]}.")


def _speed(figures: dict[str, Any], name: str = "speedup") -> list[str]:
    if figures[name] is None:
        return ["-", "-"]
    return [f"{figures[name]:.2f}×", f"{figures[f'{name}_low']:.2f}× to {figures[f'{name}_high']:.2f}×"]


def _about_trial(trial: dict[str, Any], need_consent: list[str]) -> str:
    parts = [trial["reason"]] if trial["reason"] else []
    if trial["outcome"] == "not tried" and trial["expected_pct"]:
        parts.append(f"It might save about {trial['expected_pct']:.0f}% of a step, which is a guess")
    if trial["outcome"] == "offered" and trial["change"] not in need_consent:
        parts.append("It needs no consent, and is applied together with the other offered changes")
    if trial["start_up_s"]:
        text = f"It makes the start {duration(trial['start_up_s'])} longer"
        if trial["pays_off_steps"] and trial["outcome"] in ("kept", "offered"):
            text += f", and pays off after {count(trial['pays_off_steps'], 'step')}"
        parts.append(text)
    text = ". ".join(parts)
    return text[:1].lower() + text[1:]


def _command(settings: dict[str, Any]) -> list[str] | None:
    if settings["project_dir"] or not (settings["script"].endswith(".py") or shutil.which(settings["script"])):
        return None
    start = [settings["python"] or "python"] if settings["script"].endswith(".py") else []
    if settings["nproc"] > 1:
        start = ["torchrun", f"--nproc-per-node={settings['nproc']}", *([] if start else ["--no-python"])]
    return [*start, settings["script"], *shlex.split(settings["args"])]


def _summarise_snapshots(devices: list[dict[str, Any]]) -> Iterator[Block]:
    memory, peak = devices[0], devices[0]["peak"]
    if len(devices) > 1:
        rows = []
        for device in devices:
            peaks = [size(device["peak"]["allocated_bytes"]), size(device["peak_reserved_bytes"])]
            rows.append([device["file"], str(device["device"]), *peaks])
        yield Table(["snapshot", "device", "peak allocated", "peak reserved"], rows, "The rest is about the first")
    if memory["mismatches"]:
        yield Paragraph(
            f"Warning: {count(memory['mismatches'], 'allocation')} of the history cannot be found in the snapshot's "
            "last state, so its figures may be wrong. Take the snapshot while the history is still being recorded."
        )
    if failure := memory["out_of_memory"]:
        yield Paragraph(_about_out_of_memory(failure, memory))
        yield _live_lines(failure["moment"], "Live when the memory ran out")
    took = size(peak["allocated_bytes"])
    if memory["actions"]:
        when = "at the peak"
        yield Paragraph(f"Tensors took at most {took}, and at most {size(memory['peak_reserved_bytes'])} was reserved.")
    else:
        when = "when the snapshot was taken"
        yield Paragraph(
            f"Tensors took {took} {when}. It has no history, so the true peak is not known: "
            "call torch.cuda.memory._record_memory_history() at the program's start."
        )
    if not failure or failure["moment"]["allocated_bytes"] != peak["allocated_bytes"]:
        yield _live_lines(peak, f"Live {when}")
    rows = [[cause, size(peak["unused"][name])] for name, cause in _UNUSED_MEMORY.items() if peak["unused"][name]]
    if rows:
        unused = size(peak["reserved_bytes"] - peak["allocated_bytes"])
        yield Table(["cause", "size"], rows, f"Reserved but unused {when}: {unused}")
    if memory["growth"]:
        rows = [[_short_line(line["line"]), size(line["step_bytes"])] for line in memory["growth"][:_LINES_SHOWN]]
        yield Table(["allocated by", "in each step"], rows, f"Growing over {memory['steps']} steps")
    elif memory["steps"]:
        yield Paragraph(f"Nothing grows over {memory['steps']} steps.")
    elif memory["actions"]:
        yield Paragraph("The history does not repeat three times, so it cannot show what grows from step to step.")


def _live_lines(moment: dict[str, Any], title: str) -> Table:
    largest = moment["lines"][:_LINES_SHOWN]
    rows = [[_short_line(line["line"]), size(line["size_bytes"]), f"{line['tensors']:,}"] for line in largest]
    return Table(["allocated by", "size", "tensors"], rows, title)


def _short_line(line: str) -> str:
    return line if len(line) <= _LINE_WIDTH else "…/" + "/".join(line.split("/")[-2:])


def _about_out_of_memory(failure: dict[str, Any], memory: dict[str, Any]) -> str:
    unused, wanted = failure["moment"]["unused"], failure["requested_bytes"]
    scattered = unused["empty_segments"] + unused["between_tensors"]
    text = "The memory ran out" + (f" {failure['times']:,} times, last" if failure["times"] > 1 else "")
    text += f" on a request for {size(wanted)}. The device had {size(failure['device_free_bytes'])} free, and the "
    text += f"allocator {size(scattered)} more, in pieces of at most {size(unused['largest_free'])}. "
    missing = wanted - scattered - failure["device_free_bytes"]
    if missing > 0:
        text += f"That is {size(missing)} too little, so no setting of the allocator helps"
        if unused["awaiting_stream"] >= missing:
            text += f", but {size(unused['awaiting_stream'])} was waiting for another stream: synchronise before it."
        else:
            text += ": make the tensors below smaller by at least that, with a smaller batch or recomputing."
    elif memory["is_expandable"]:
        text += "Together that is enough, but segments are expandable already: call empty_cache() before it."
    else:
        text += "Together that is enough for this request: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True "
        text += "(PYTORCH_NPU_ALLOC_CONF on Ascend), which lets the allocator join the pieces."
    if growing := sum(line["step_bytes"] for line in memory["growth"]):
        text += f" Memory also grows by {size(growing)} a step, most at {memory['growth'][0]['line']}; end that first."
    return text
