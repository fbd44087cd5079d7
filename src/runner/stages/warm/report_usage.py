"""What a warm run says of real traffic: recorded calls, the budget, buckets, and shapes outside the plan."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.display.blocks import Block, Code, Paragraph, Table
from runner.display.numbers import count, duration, percent
from runner.display.run_files import RunFiles
from runner.display.shell_lines import override, short_path
from runner.stages.warm.result import SHAPES_FILE

_COUNTS_SHOWN = 8
# Few shapes are timed, so only a large difference means anything.
_CLEARLY_FASTER = 1.3


def recorded(run: RunFiles) -> Iterator[Block]:
    result, rows = run.result, run.table(SHAPES_FILE)
    shapes, calls = Counter(row["network"] for row in rows), Counter[str]()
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


def budget(run: RunFiles) -> Iterator[Block]:
    if run.result["budget_used_up"]:
        yield Paragraph(f"The budget of {duration(run.config['warm']['budget_s'])} is used up. {_next_run(run)}")


def _next_run(run: RunFiles) -> str:
    result = run.result
    if result["shapes_warmed"] == result["shapes_cached"] and not result["shapes_failed"]:
        return "Nothing new was warmed in it, so raise warm.budget_s."
    lasts = result["cache_folders"] and not run.config["warm"]["fresh"]
    return "The same job goes on from here." if lasts else "A later run would start over."


def _buckets(network: str, axis: str, buckets: dict[str, Any]) -> Iterator[Block]:
    waste, chosen = buckets["waste_pct_by_count"], len(buckets["sizes"])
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
