"""What a warm run says about `exec`: how much it can serve, the line that starts it, and what it has missed."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from runner.backends.cache_folder import default_cache_dir
from runner.backends.registry import BACKENDS
from runner.display.blocks import Block, Code, Paragraph
from runner.display.numbers import count, percent
from runner.display.run_files import RunFiles
from runner.display.shell_lines import exec_command, override, replay_command, short_path

_ROUTES = {
    "adapted": "pads them to warmed sizes",
    "library_off": "runs them without MIOpen",
    "fast_find": "runs them with MIOPEN_FIND_MODE=FAST",
    "as_is": "runs them as they are",
}


def exec_forecast(run: RunFiles) -> Iterator[Block]:
    covered_pct = run.result["exec_covered_pct"]
    if covered_pct is None:
        return
    model = run.config["model"]
    if run.config["shape_grid"]["file"]:
        calls = "the recorded calls"
    elif any(network["receives"] for network in model["networks"].values()):
        calls = f"the shapes that {model['application'] or 'the application'} can send"
    else:
        calls = "the planned shapes"
    text = f"Under exec, {percent(covered_pct)} of {calls} run on warmed kernels"
    if covered_pct:
        yield Paragraph(f"{text}, with {percent(run.result['exec_padding_pct'])} more convolution arithmetic:")
        yield exec_line(run)
    else:
        yield Paragraph(f"{text}.")
    result = run.result
    if result["mode"] == "coverage" and result["shapes_cached"] < result["shapes_planned"] and covered_pct < 100:
        yield from _warm_this_plan(run)


def exec_line(run: RunFiles) -> Code:
    settings, cache = run.config["warm"], Path(run.result["cache_dir"])
    consent = ["--allow", ",".join(run.result["allow"])] if run.result["allow"] else []
    if settings["cache_dir"] or settings["fresh"]:
        return exec_command(["--find-db" if cache.is_file() else "--cache-dir", short_path(cache), *consent])
    # The user's own variables moved the default folders.
    assignments = [
        f"{name}={shlex.quote(value)}"
        for name, value in run.result["cache_variables"].items()
        if value in run.result["cache_folders"] and not Path(value).is_relative_to(default_cache_dir())
    ]
    return Code(" ".join([*assignments, exec_command(consent).text]))


def route(run: RunFiles) -> Iterator[Block]:
    if chosen := run.result["exec_route"]:
        yield Paragraph(f"For convolutions near a warmed size, exec {_ROUTES[chosen]}.")


def misses(run: RunFiles) -> Iterator[Block]:
    missed = run.result["exec_misses"]
    if not missed:
        return
    yield Paragraph(
        f"Programs under exec missed {count(missed['problems'], 'convolution problem')} in "
        f"{count(missed['calls'], 'call')}: no warmed problem was near. To warm them:"
    )
    words = ["stage=warm", "device=rocm", override("shape_grid.file", short_path(Path(missed["file"])))]
    if chosen := run.config["warm"]["cache_dir"]:
        words.append(override("warm.cache_dir", short_path(Path(run.result["cache_dir"] or chosen))))
    yield Code(shlex.join(["python", "-m", "runner", *words]))


def _warm_this_plan(run: RunFiles) -> Iterator[Block]:
    backend = BACKENDS[run.result["backend"]]
    if not backend.keeps_find_db or Path(run.result["cache_dir"]).is_file():
        return
    changes = ["warm.mode=auto", f"device.backend={backend.name}"]
    changes += [f"warm.{switch}=false" for switch in ("fresh", "check") if run.config["warm"][switch]]
    yield Paragraph("To warm this plan on the GPU:")
    yield Code(replay_command(run.directory, changes))
