"""The summary of `job=warm_program`, and what each engine reached."""

import shlex
from collections.abc import Iterator
from typing import Any

from runner.display.blocks import Block, Code, Paragraph, Table
from runner.display.numbers import count, duration, figure, percent
from runner.display.run_files import RunFiles
from runner.formats.consent import ASSUMPTIONS
from runner.stages.warm.report_exec import budget, exec_line


def program_summary(run: RunFiles) -> Iterator[Block]:
    result = run.result
    has_packages = any(network["engine"] for network in result["networks"].values())
    if result["networks"]:
        yield from _modules(result)
    if result["caches"]:
        yield from _caches(result["caches"], run.config["warm"]["check"])
    yield from map(Paragraph, result["notes"])
    yield from budget(run)
    if has_packages:
        covered = percent(result["calls_covered_pct"])
        calls = count(result["calls_recorded"], "recorded call")
        yield Paragraph(f"Covered: {covered} of the {calls} spend most of their time in packages.")
        if result["speedup"]:
            yield Paragraph(_measured(result))
        for name in result["allow"]:
            yield Paragraph(_consent(name))
        if result["program"]:
            yield from _whole_runs(result["program"])
    elif not result["caches"]:
        yield Paragraph("No measurable speed-up: every module stays eager, and no package was kept.")
        return
    elif result["networks"]:
        yield Paragraph("No package was kept, so exec can shorten only the start of the program.")
    yield Paragraph("Start the program with:")
    line = exec_line(run).text
    yield Code(line.removesuffix("YOUR_COMMAND") + shlex.join(result["command"]) if result["command"] else line)


def _modules(result: dict[str, Any]) -> Iterator[Block]:
    networks = result["networks"]
    rows = [
        [name, percent(network["time_pct"]), _kept(network), _times(network["speedup"])]
        for name, network in networks.items()
    ]
    yield Table(["module", "time", "engine", "speed-up"], rows)
    yield Paragraph("A module's time is its share of all time in modules, and includes the modules inside it.")
    yield from engine_outcomes(result)
    for name, network in networks.items():
        for candidate, agreement in network["agreement"].items():
            if candidate == network["engine"]:
                lead = f"{name} computes in 16 bits, where rounding can change a generated text"
                yield Paragraph(f"{lead}; {_agreement(agreement)}.")
            else:
                yield Paragraph(f"{name} with {candidate}, {_agreement(agreement)}.")


def _caches(caches: dict[str, Any], is_check: bool) -> Iterator[Block]:
    rows = [
        [name, *(figure(field, cache[field]) for field in ("hits", "misses", "files", "size_bytes"))]
        for name, cache in caches.items()
    ]
    yield Table(["cache", "hits", "misses", "files added", "size added"], rows)
    if is_check:
        yield Paragraph("The program has compiled nothing.")
    elif any(cache["misses"] for cache in caches.values()):
        yield Paragraph("The same job with warm.check=true shows whether the next start compiles anything.")


def engine_outcomes(result: dict[str, Any]) -> Iterator[Block]:
    """What each engine reached where several were tried, and why a module stays eager."""
    for name, network in result["networks"].items():
        if network.get("path"):
            name = f"{name} ({network['path']})"
        if network.get("sizes"):
            yield Paragraph(f"{name} is served for {network['sizes']}.")
        if network["why_eager"]:
            yield Paragraph(f"{name} stays eager: {network['why_eager']}.")
        elif len(network["engines"]) > 1:
            outcomes = (
                f"{engine} ({outcome})" if isinstance(outcome, str) else f"{engine} {_times(outcome)}"
                for engine, outcome in network["engines"].items()
            )
            yield Paragraph(f"{name} against eager: {', '.join(outcomes)}.")


def _kept(network: dict[str, Any]) -> str:
    if network["precision"] != "keep":
        return f"{network['engine']} {network['precision']}"
    return str(network["engine"] or "eager")


def _agreement(agreement: dict[str, Any]) -> str:
    measures = []
    if "top_1" in agreement:
        answers = count(int(agreement["answers"]), "top-1 answer")
        measures.append(f"{percent(100 * agreement['top_1'])} of {answers} are the same as eager's")
    if "cosine" in agreement:
        measures.append(f"the mean cosine similarity to eager's output is {agreement['cosine']:.5f}")
    return f"on {count(int(agreement['calls']), 'recorded call')}: {', and '.join(measures) or 'nothing was compared'}"


def _times(speedup: float | None) -> str:
    return f"{speedup:.2f}×" if speedup else "-"


def _measured(result: dict[str, Any]) -> str:
    interval = f"90% interval: {_times(result['speedup_low'])} to {_times(result['speedup_high'])}"
    text = (
        f"Under exec, the program's module calls run at {_times(result['speedup'])} their speed ({interval}), "
        f"with {count(result['threads'], 'thread')}. Its time outside modules does not change."
    )
    if result["speedup_low"] <= 1:
        text = f"No measurable speed-up, and the packages were kept only because of warm.min_speedup. {text}"
    text += (
        f" Loading the packages and comparing them with eager costs a process {result['extra_memory_mib']:,.0f} MiB "
        f"and {duration(result['first_call_extra_s'])}."
    )
    if calls := result.get("break_even_calls"):
        text += f" It has won that time back after {count(calls, 'call')}."
        if calls > result["calls_recorded"]:
            text += " In a run as short as this one, the modules get no faster."
    return text


def _consent(name: str) -> str:
    without = "calls with gradients on run eagerly" if name == "no_grad" else "that precision is not used"
    return f"This needs --allow {name}, which assumes that {ASSUMPTIONS[name]}. Without it, {without}."


def _whole_runs(runs: dict[str, Any]) -> Iterator[Block]:
    under_exec = duration(runs["exec_s"])
    plain = duration(runs["plain_s"])
    text = f"In one run each, the whole program took {under_exec} under exec and {plain} without it."
    if runs["same_output"]:
        yield Paragraph(f"{text} It printed the same.")
        return
    yield Paragraph(f"{text} Its output differed. run.log has both; - is without exec, and + is under it:")
    yield Code("\n".join(runs["differences"]))
