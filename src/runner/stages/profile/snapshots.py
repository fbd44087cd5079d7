"""A profile job on memory snapshots: its result, its summary and its plot."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.display.blocks import Block, Paragraph, Table
from runner.display.numbers import count, size
from runner.errors import Refused
from runner.formats.files import walk
from runner.stages.profile.result import ProfileResult
from runner.traces.read import registry
from runner.traces.snapshots import MAX_GIB, SUFFIXES, DeviceMemory, explain_devices, is_pickle
from runner.traces.trace import within_memory

_LINES_SHOWN = 8
_LINE_WIDTH = 56
_CAUSES = {
    "empty_segments": "empty segments, kept for reuse; empty_cache() gives them back",
    "between_tensors": "gaps in segments that hold tensors (fragmentation)",
    "awaiting_stream": "freed tensors that another stream still uses",
    "rounding": "sizes rounded up to 512 bytes",
}


def snapshots_in(source: Path) -> list[Path]:
    """None of a folder that may also hold traces."""
    if not source.is_dir():
        return [source] if source.is_file() and os.access(source, os.R_OK) and is_pickle(source) else []
    files = walk(source)[0]
    if any(file.name.endswith(registry.SUFFIXES) for file in files):
        return []
    return [file for file in files if file.suffix in SUFFIXES]


def analyse_snapshots(source: Path, files: list[Path]) -> ProfileResult:
    devices: list[DeviceMemory] = []
    for file in files:
        with within_memory(file, MAX_GIB):
            devices += explain_devices(file, str(file.relative_to(source)) if source.is_dir() else file.name)
    if not devices:
        raise Refused(f"{source} is empty: the snapshot was taken before anything was on the device")
    # The summary explains the first.
    devices.sort(key=lambda device: (device.out_of_memory is None, -device.peak.allocated_bytes))
    return ProfileResult(
        traces=str(source),
        world_size=len(files),
        ranks=[],
        on_device=True,
        mean_step={},
        peak_memory_gib=max(device.peak.allocated_bytes for device in devices) / 2**30,
        peak_reserved_gib=max(device.peak_reserved_bytes for device in devices) / 2**30,
        snapshots=devices,
    )


def summarise_snapshots(devices: list[dict[str, Any]]) -> Iterator[Block]:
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
        yield Paragraph(_about_failure(failure, memory))
        yield _lines(failure["moment"], "Live when the memory ran out")
    if memory["actions"]:
        when = "at the peak"
        yield Paragraph(
            f"Tensors took at most {size(peak['allocated_bytes'])}, and at most "
            f"{size(memory['peak_reserved_bytes'])} was reserved."
        )
    else:
        when = "when the snapshot was taken"
        yield Paragraph(
            f"Tensors took {size(peak['allocated_bytes'])} {when}. It has no history, so the true peak is not known: "
            "call torch.cuda.memory._record_memory_history() at the program's start."
        )
    if not failure or failure["moment"]["allocated_bytes"] != peak["allocated_bytes"]:
        yield _lines(peak, f"Live {when}")
    rows = [[cause, size(peak["unused"][name])] for name, cause in _CAUSES.items() if peak["unused"][name]]
    if rows:
        unused = size(peak["reserved_bytes"] - peak["allocated_bytes"])
        yield Table(["cause", "size"], rows, f"Reserved but unused {when}: {unused}")
    if memory["growth"]:
        rows = [[_short(line["line"]), size(line["step_bytes"])] for line in memory["growth"][:_LINES_SHOWN]]
        yield Table(["allocated by", "in each step"], rows, f"Growing over {memory['steps']} steps")
    elif memory["steps"]:
        yield Paragraph(f"Nothing grows over {memory['steps']} steps.")
    elif memory["actions"]:
        yield Paragraph("The history does not repeat three times, so it cannot show what grows from step to step.")


def _lines(moment: dict[str, Any], title: str) -> Table:
    largest = moment["lines"][:_LINES_SHOWN]
    rows = [[_short(line["line"]), size(line["size_bytes"]), f"{line['tensors']:,}"] for line in largest]
    return Table(["allocated by", "size", "tensors"], rows, title)


def _short(line: str) -> str:
    return line if len(line) <= _LINE_WIDTH else "…/" + "/".join(line.split("/")[-2:])


def _about_failure(failure: dict[str, Any], memory: dict[str, Any]) -> str:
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


def draw_snapshot(memory: dict[str, Any], axes: Any) -> None:
    positions = [point[0] for point in memory["curve"]]
    for column, label, colour in ((2, "reserved", "#d5dae2"), (1, "allocated", "#3b6fb6")):
        axes.fill_between(positions, [point[column] / 2**20 for point in memory["curve"]], label=label, color=colour)
    if failure := memory["out_of_memory"]:
        axes.axvline(failure["moment"]["position"], color="#d9622b", label="out of memory")
    axes.set(xlabel="the allocator's actions, in order", ylabel="MiB", ylim=(0, None))
