"""What a warm run says of real use: what `exec` serves and misses, recorded calls, buckets, and a warmed program."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.backends.cache_folder import default_cache_dir
from runner.backends.registry import BACKENDS
from runner.display.blocks import Answer, Block, Code, Paragraph, Table, exec_command, override, short_path
from runner.display.numbers import count, duration, figure, percent
from runner.display.run_files import RunFiles
from runner.formats.consent import ASSUMPTIONS
from runner.formats.run_record import CONFIG_FILE
from runner.stages.warm.result import SHAPES_FILE

_ROUTES = {
    "adapted": "pads them to warmed sizes",
    "library_off": "runs them without MIOpen",
    "fast_find": "runs them with MIOPEN_FIND_MODE=FAST",
    "as_is": "runs them as they are",
}
_COUNTS_SHOWN = 8
# Few shapes are timed, so only a large difference means anything.
_CLEARLY_FASTER = 1.3


def exec_forecast(run: RunFiles) -> Iterator[Block]:
    result = run.result
    covered_pct = result["exec_covered_pct"]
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
        yield Answer(f"{text}, with {percent(result['exec_padding_pct'])} more convolution arithmetic:")
        yield exec_line(run)
    else:
        yield Answer(f"{text}.")
    if result["planned_covered_pct"] is not None and result["planned_covered_pct"] > covered_pct:
        cost = count(result["conv_problems"], "problem")
        shares = f"{percent(result['planned_covered_pct'])} do, with {percent(result['planned_padding_pct'])} padding"
        yield Answer(f"Once this grid's {cost} are warmed, {shares}.")
    has_gap = result["mode"] == "coverage" and result["shapes_cached"] < result["shapes_planned"] and covered_pct < 100
    if has_gap and BACKENDS[result["backend"]].keeps_find_db and not Path(result["cache_dir"]).is_file():
        yield Paragraph("To warm this plan on the GPU:")
        yield replay_to_warm(run, "warm.mode=auto", f"device.backend={result['backend']}")


def replay_to_warm(run: RunFiles, *changes: str) -> Code:
    switched_off = [f"warm.{switch}=false" for switch in ("fresh", "check") if run.config["warm"][switch]]
    job = override("job", short_path(run.directory / CONFIG_FILE))
    return Code(shlex.join(["python", "-m", "runner", job, *changes, *switched_off]))


def exec_line(run: RunFiles, command: list[str] | None = None) -> Code:
    settings = run.config["warm"]
    cache = Path(run.result["cache_dir"])
    consent = ["--allow", ",".join(run.result["allow"])] if run.result["allow"] else []
    if settings["cache_dir"] or settings["fresh"]:
        return exec_command(["--find-db" if cache.is_file() else "--cache-dir", short_path(cache), *consent], command)
    # The user's own variables moved the default folders.
    assignments = [
        f"{name}={shlex.quote(value)}"
        for name, value in run.result["cache_variables"].items()
        if value in run.result["cache_folders"] and not Path(value).is_relative_to(default_cache_dir())
    ]
    return Code(" ".join([*assignments, exec_command(consent, command).text]))


def misses(run: RunFiles) -> Iterator[Block]:
    missed = run.result["exec_misses"]
    if not missed:
        return
    amount = f"{count(missed['problems'], 'convolution problem')} in {count(missed['calls'], 'call')}"
    yield Paragraph(f"Programs under exec missed {amount}: no warmed problem was near. To warm them:")
    words = ["stage=warm", "device=rocm", override("shape_grid.file", short_path(Path(missed["file"])))]
    if chosen := run.config["warm"]["cache_dir"]:
        words.append(override("warm.cache_dir", short_path(Path(run.result["cache_dir"] or chosen))))
    yield Code(shlex.join(["python", "-m", "runner", *words]))


def recorded(run: RunFiles) -> Iterator[Block]:
    result = run.result
    rows = run.table(SHAPES_FILE)
    shapes = Counter(row["network"] for row in rows)
    calls = Counter[str]()
    for row in rows:
        calls[row["network"]] += int(row["count"])
    yield Table(["network", "shapes", "calls"], [[name, f"{shapes[name]:,}", f"{calls[name]:,}"] for name in shapes])
    yield from map(Paragraph, result["notes"])
    if rows:
        yield Paragraph("To warm them, most frequent first, add this to the job that builds the model:")
        yield Code(shlex.quote(override("shape_grid.file", short_path(Path(result["shape_file"])))))


def usage(run: RunFiles) -> Iterator[Block]:
    result = run.result
    if result["calls_covered_pct"] is not None:
        padded = ", once they are padded" if any(counts["buckets"] for counts in result["networks"].values()) else ""
        share = percent(result["calls_covered_pct"])
        yield Paragraph(f"Covered: {share} of the {count(result['calls_recorded'], 'recorded call')}{padded}.")
    yield from budget(run)
    for name, network in result["networks"].items():
        for axis, buckets in network["buckets"].items():
            yield from _buckets(name, axis, buckets)
    if result["alternatives"]:
        yield from _alternatives(result["alternatives"], advise=not result["exec_route"])
    if result["exec_route"]:
        yield Paragraph(f"For convolutions near a warmed size, exec {_ROUTES[result['exec_route']]}.")


def budget(run: RunFiles) -> Iterator[Block]:
    result = run.result
    if not result["budget_used_up"]:
        return
    lasts = result["cache_folders"] and not run.config["warm"]["fresh"]
    advice = "The same job goes on from here." if lasts else "A later run would start over."
    if result["shapes_warmed"] == result["shapes_cached"] and not result["shapes_failed"]:
        advice = "Nothing new was warmed in it, so raise warm.budget_s."
    yield Paragraph(f"The budget of {duration(run.config['warm']['budget_s'])} is used up. {advice}")


def _buckets(network: str, axis: str, buckets: dict[str, Any]) -> Iterator[Block]:
    waste = buckets["waste_pct_by_count"]
    chosen = len(buckets["sizes"])
    shown = sorted({chosen, len(waste), *(2**power for power in range(len(waste).bit_length()))})[-_COUNTS_SHOWN:]
    cells = ["padding", *(f"{waste[number - 1]:.1f}%" for number in shown)]
    yield Table(["buckets", *map(str, shown)], [cells], f"{network}: padding along {axis}")
    yield Paragraph(f"With {count(chosen, 'bucket')}, padding adds {buckets['waste_pct']:.1f}%. In your program:")
    yield Code(f"sizes = {buckets['sizes']}\npadded = next((size for size in sizes if size >= {axis}), {axis})")


def _alternatives(ways: list[dict[str, Any]], advise: bool) -> Iterator[Block]:
    rows = [[way["setting"], duration(way["first_call_s"]), duration(way["repeat_call_s"])] for way in ways]
    yield Table(["", "first call", "repeat"], rows, "Shapes outside the plan")
    if not advise:
        return
    new, repeated = (min(ways, key=lambda way: way[field]) for field in ("first_call_s", "repeat_call_s"))
    if new["first_call_s"] * _CLEARLY_FASTER > ways[0]["first_call_s"]:
        yield Paragraph("A new shape is served best as it is: no setting is clearly quicker.")
        return
    text = f"A new shape is served best by: {new['setting']}."
    if new["repeat_call_s"] > repeated["repeat_call_s"] * _CLEARLY_FASTER:
        calls = (repeated["first_call_s"] - new["first_call_s"]) / (new["repeat_call_s"] - repeated["repeat_call_s"])
        text += f" One that comes back more than {calls:,.0f} times is served better by: {repeated['setting']}."
    yield Paragraph(text)


def program_summary(run: RunFiles) -> Iterator[Block]:
    result = run.result
    if result["networks"]:
        yield from _modules(result)
    if result["caches"]:
        yield from _caches(result["caches"], run.config["warm"]["check"])
    yield from map(Paragraph, result["notes"])
    yield from budget(run)
    if any(network["engine"] for network in result["networks"].values()):
        covered = percent(result["calls_covered_pct"])
        calls = count(result["calls_recorded"], "recorded call")
        yield Paragraph(f"Covered: {covered} of the {calls} spend most of their time in packages.")
        if result["speedup"]:
            yield Answer(_measured(result))
        for name in result["allow"]:
            without = "calls with gradients on run eagerly" if name == "no_grad" else "that precision is not used"
            yield Paragraph(
                f"This needs --allow {name}, which assumes that {ASSUMPTIONS[name]}. Without it, {without}."
            )
        if result["program"]:
            yield from _whole_runs(result["program"])
    elif not result["caches"]:
        yield Answer("No measurable speed-up: every module stays eager, and no package was kept.")
        return
    elif result["networks"]:
        yield Answer("No package was kept, so exec can shorten only the start of the program.")
    yield Answer("Start the program with:")
    yield exec_line(run, result["command"])


def _modules(result: dict[str, Any]) -> Iterator[Block]:
    networks = result["networks"]
    rows = [[name, percent(its["time_pct"]), _kept(its), _times(its["speedup"])] for name, its in networks.items()]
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
    fields = ("hits", "misses", "files", "size_bytes")
    rows = [[name, *(figure(field, cache[field]) for field in fields)] for name, cache in caches.items()]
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
        f" Each process needs {result['extra_memory_mib']:,.0f} MiB more memory, and its first calls take "
        f"{duration(result['first_call_extra_s'])} longer, to load the packages and compare them with eager."
    )
    if calls := result["break_even_calls"]:
        text += f" It has won that time back after {count(calls, 'call')}."
        if calls > result["calls_recorded"]:
            text += " In a run as short as this one, the modules get no faster."
    return text


def _whole_runs(runs: dict[str, Any]) -> Iterator[Block]:
    under_exec = duration(runs["exec_s"])
    plain = duration(runs["plain_s"])
    text = f"In one run each, the whole program took {under_exec} under exec and {plain} without it."
    if runs["same_output"]:
        yield Paragraph(f"{text} It printed the same.")
        return
    yield Paragraph(f"{text} Its output differed. run.log has both; - is without exec, and + is under it:")
    yield Code("\n".join(runs["differences"]))
