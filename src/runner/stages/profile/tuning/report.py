"""The summary of `job=tune_training`."""

import shlex
from collections.abc import Iterator
from typing import Any

from runner.display.blocks import Block, Code, Paragraph, Table
from runner.display.numbers import count, duration, figure
from runner.display.run_files import RunFiles
from runner.display.shell_lines import exec_command, short_path
from runner.formats.consent import ASSUMPTIONS
from runner.formats.tuning_file import ALLOWED_IN_VERSION_1


def summarise_tuning(run: RunFiles) -> Iterator[Block]:
    tuning = run.result["tuning"]
    trials = tuning["trials"]
    if trials:
        rows = [[trial["change"], trial["outcome"], *_speed(trial)] for trial in trials]
        yield Table(["change", "outcome", "speed-up", "90% interval"], rows, "Each on top of the faster ones before it")
    else:
        yield Paragraph("The profile gives no reason to try any change.")
    for trial in trials:
        if text := _about(trial):
            yield Paragraph(f"{trial['change']}: {text}.")
    starts = f"The script was started {count(tuning['starts'], 'time')}."
    plain = figure("_us", tuning["plain_step_us"])
    if tuning["kept"]:
        tuned = figure("_us", tuning["tuned_step_us"])
        yield Paragraph(
            f"With {', '.join(tuning['kept'])}, a step takes {tuned} in place of {plain}: "
            f"{tuning['speedup']:.2f}× as fast (90% interval: {_speed(tuning)[1]}). {starts} Train with:"
        )
        # An earlier release kept changes that need consent now. Its results have no `offered`.
        allowed = run.config["profile"]["allow"] if "offered" in tuning else ALLOWED_IN_VERSION_1
        yield from _how_to_apply(run, [name for name in tuning["kept"] if name in ASSUMPTIONS and name not in allowed])
    elif tuning.get("offered"):
        yield Paragraph(f"Nothing was kept: a step takes {plain}, and it gets faster only with your consent. {starts}")
    else:
        yield Paragraph(f"Nothing was kept: a step takes {plain}, and no change was measurably faster. {starts}")
    if tuning.get("offered"):
        speedup, interval = _speed(tuning, "offered_speedup")
        yield Paragraph(
            f"If you allow {', '.join(tuning['offered'])}, a step is {speedup} as fast as the plain script's "
            f"(90% interval: {interval}). The job has checked only the first steps:"
        )
        yield from _how_to_apply(run, tuning["offered"])
    if sources := [trial["source"] for trial in trials if trial["outcome"] in ("kept", "offered")]:
        yield Paragraph("Or make the same changes in your source, where nothing checks them:")
        yield Code("\n".join(sources))


def _how_to_apply(run: RunFiles, allow: list[str]) -> Iterator[Block]:
    options = ["--tuning", short_path(run.directory)]
    if allow:
        options += ["--allow", ",".join(allow)]
    yield Code(exec_command(options).text.removesuffix("YOUR_COMMAND") + _command(run.config["profile"]))
    for name in allow:
        yield Paragraph(f"{name} assumes that {ASSUMPTIONS[name]}.")


def _speed(figures: dict[str, Any], name: str = "speedup") -> list[str]:
    if figures[name] is None:
        return ["-", "-"]
    return [f"{figures[name]:.2f}×", f"{figures[f'{name}_low']:.2f}× to {figures[f'{name}_high']:.2f}×"]


def _about(trial: dict[str, Any]) -> str:
    parts = [trial["reason"]] if trial["reason"] else []
    if trial["outcome"] == "not tried":
        parts.append(f"It might save about {trial['expected_pct']:.0f}% of a step, which is a guess")
    if trial["outcome"] == "offered" and trial["change"] not in ASSUMPTIONS:
        parts.append("It needs no consent, and is applied together with the other offered changes")
    if trial["start_up_s"]:
        text = f"It makes the start {duration(trial['start_up_s'])} longer"
        if trial["pays_off_steps"] and trial["outcome"] in ("kept", "offered"):
            text += f", and pays off after {count(trial['pays_off_steps'], 'step')}"
        parts.append(text)
    text = ". ".join(parts)
    return text[:1].lower() + text[1:]


def _command(settings: dict[str, Any]) -> str:
    if not settings["script"].endswith(".py") or settings["project_dir"] or settings["python"]:
        return "YOUR_COMMAND"
    start = ["python"] if settings["nproc"] == 1 else ["torchrun", f"--nproc-per-node={settings['nproc']}"]
    return shlex.join([*start, settings["script"], *shlex.split(settings["args"])])
