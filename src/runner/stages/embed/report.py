"""The summary of an embed run. It has no plot: importing matplotlib would double the time of a build step."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.backends.cache_folder import PACKAGES
from runner.backends.compile_caches import INDUCTOR
from runner.backends.registry import KERNEL_CACHES
from runner.display.blocks import Answer, Block, Code, Paragraph, Table, exec_command, override, short_path
from runner.display.numbers import size
from runner.display.run_files import RunFiles

_ITEMS_SHOWN = 40
_USE = {
    "string": "Each array is a std::vector<uint8_t>.",
    "vector": "Each array is a std::vector<uint8_t>.",
    "array": "Each array NAME has NAME_size bytes.",
    "incbin": "Each array NAME has NAME_size bytes. Keep the .bin files beside the header. "
    "With -flto, give its folder to -I as an absolute path.",
}


def summarise(run: RunFiles) -> Iterator[Block]:
    result, settings = run.result, run.config["embed"]
    items = result["items"]
    rows = [[item["name"], size(item["size_bytes"]), item["detail"]] for item in items[:_ITEMS_SHOWN]]
    title = f"The first {len(rows)} of {len(items):,}" if len(rows) < len(items) else ""
    yield Table(["name", "size", "holds"], rows, title)
    if facts := {name: value for name, value in result["fingerprint"].items() if name != "processor_features"}:
        yield Paragraph(f"Built on: {', '.join(f'{name} {value}' for name, value in facts.items())}.")
    yield from map(Paragraph, result["notes"])
    if not result["output"] or run.record.status != "ok":
        return
    output = short_path(Path(result["output"]))
    done = f"{'Wrote' if result['changed'] else 'Already up to date:'} {output}"
    parts = {item["name"].partition("/")[0] for item in items}
    if settings["task"] == "header":
        yield Answer(f"{done}. {_USE[settings['format']]}")
    elif settings["task"] == "bundle":
        yield Answer(f"{done}. On the other machine:")
        name = Path(output).name
        inputs = override("embed.inputs", f"./{name}" if name[0] == "~" else name)
        yield Code(f"python -m runner job=restore_cache {shlex.quote(inputs)}")
    elif parts & {*KERNEL_CACHES, PACKAGES} or result["cache_variables"]:
        yield Answer(f"{done}. Start your program with:")
        yield exec_command(["--cache-dir", output] if settings["output"] else [])
        if INDUCTOR.part in parts:
            yield Paragraph("torch.compile still needs a C++ compiler (g++) on this machine, also with a warm cache.")
    else:
        yield Answer(done)


def headline(result: dict[str, Any]) -> dict[str, Any]:
    return {"size_bytes": sum(item["size_bytes"] for item in result["items"]), "changed": result["changed"]}


def sweep_notes(points: list[RunFiles]) -> Iterator[str]:
    written = {(point.result["output"], str(point.config["embed"]), str(point.result["items"])) for point in points}
    outputs = [output for output, *_ in written if output]
    if len(set(outputs)) < len(outputs):
        yield "Several points wrote to one output, so it holds what the last of them left."
