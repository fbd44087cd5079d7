"""The summary of `job=tune_training`."""

import shlex
from collections.abc import Iterator
from typing import Any

from runner.display.blocks import Block, Code, Paragraph, Table
from runner.display.numbers import count, duration, figure
from runner.display.run_files import RunFiles
from runner.display.shell_lines import exec_command, short_path


def summarise_tuning(run: RunFiles) -> Iterator[Block]:
    tuning = run.result["tuning"]
    trials = tuning["trials"]
    if trials:
        rows = [[trial["change"], trial["outcome"], *_speed(trial)] for trial in trials]
        yield Table(["change", "outcome", "speed-up", "90% interval"], rows, "Each on top of those kept before it")
    else:
        yield Paragraph("The profile gives no reason to try any change.")
    for trial in trials:
        if text := _about(trial):
            yield Paragraph(f"{trial['change']}: {text}.")
    starts, plain = f"The script was started {count(tuning['starts'], 'time')}.", figure("_us", tuning["plain_step_us"])
    if not tuning["kept"]:
        yield Paragraph(f"Nothing was kept: a step takes {plain}, and no change was measurably faster. {starts}")
        return
    yield Paragraph(
        f"With {', '.join(tuning['kept'])}, a step takes {figure('_us', tuning['tuned_step_us'])} in place of {plain}: "
        f"{tuning['speedup']:.2f}× as fast (90% interval: {_speed(tuning)[1]}). {starts} Train with:"
    )
    line = exec_command(["--tuning", short_path(run.directory)]).text
    yield Code(line.removesuffix("YOUR_COMMAND") + _command(run.config["profile"]))
    yield Paragraph("Or make the same changes in your source:")
    yield Code("\n".join(trial["source"] for trial in trials if trial["outcome"] == "kept"))


def _speed(figures: dict[str, Any]) -> list[str]:
    if figures["speedup"] is None:
        return ["-", "-"]
    return [f"{figures['speedup']:.2f}×", f"{figures['speedup_low']:.2f}× to {figures['speedup_high']:.2f}×"]


def _about(trial: dict[str, Any]) -> str:
    parts = [trial["reason"]] if trial["reason"] else []
    if trial["outcome"] == "not tried":
        parts.append(f"It might save about {trial['expected_pct']:.0f}% of a step, which is a guess")
    if trial["start_up_s"]:
        text = f"It makes the start {duration(trial['start_up_s'])} longer"
        if trial["pays_off_steps"] and trial["outcome"] == "kept":
            text += f", and pays off after {count(trial['pays_off_steps'], 'step')}"
        parts.append(text)
    text = ". ".join(parts)
    return text[:1].lower() + text[1:]


def _command(settings: dict[str, Any]) -> str:
    if not settings["script"].endswith(".py") or settings["project_dir"] or settings["python"]:
        return "YOUR_COMMAND"
    start = ["python"] if settings["nproc"] == 1 else ["torchrun", f"--nproc-per-node={settings['nproc']}"]
    return shlex.join([*start, settings["script"], *shlex.split(settings["args"])])
