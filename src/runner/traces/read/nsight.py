"""Nsight Systems' SQLite export, and its own report, which `nsys` exports."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from runner.formats.files import scratch_folder
from runner.traces.read.rows import MAX_DATABASE_GIB, Database, Row, database_reader, named_range, opened, trace_of
from runner.traces.trace import NotATrace, Source, Trace, TraceReader, within_memory

# A global id holds the process above the thread, in 24 bits each.
_PROCESS, _THREAD = "IFNULL({} >> 24 & 0xFFFFFF, 0)", "globalTid & 0xFFFFFF"
_ON_HOST = f"start, end, {_PROCESS.format('globalTid')}, {_THREAD}"
_ON_DEVICE = f"start, end, {_PROCESS.format('globalPid')}, deviceId, streamId, correlationId"
_COPIES = {1: "Memcpy HtoD", 2: "Memcpy DtoH", 8: "Memcpy DtoD", 10: "Memcpy PtoP"}
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_ABOUT_GRAPHS = "each CUDA graph counts as one kernel, communication included; nsys --cuda-graph-trace=node splits it"
_RANGE_TYPES = "59, 60"
_API_VERSION = re.compile(r"_v\d+$")


def _read_export(path: Path, named_as: Path | None = None) -> Trace:
    source = Source(named_as or path)
    with opened(path) as database:
        for name, capability in database.select("name, computeMajor", "TARGET_INFO_GPU", "LIMIT 1"):
            source.device_name = name
            source.capability = capability
        if any(database.select("1", _GRAPHS, "LIMIT 1")):
            source.notes.append(_ABOUT_GRAPHS)
        return trace_of(_rows(database), source, "nsys profile --trace=cuda,nvtx")


def _rows(database: Database) -> Iterator[Row]:
    strings = {number: str(text) for number, text in database.select("id, value", "StringIds")}
    for table, name_column, category, names, default in (
        ("CUPTI_ACTIVITY_KIND_KERNEL", "demangledName", "kernel", strings, "(unnamed kernel)"),
        ("CUPTI_ACTIVITY_KIND_MEMCPY", "copyKind", "gpu_memcpy", _COPIES, "Memcpy"),
        ("CUPTI_ACTIVITY_KIND_MEMSET", "NULL", "gpu_memset", {}, "Memset"),
        (_GRAPHS, "NULL", "kernel", {}, "CUDA graph"),
    ):
        for start, end, process, device, stream, link, name in database.select(f"{_ON_DEVICE}, {name_column}", table):
            yield start, end, category, names.get(name, default), process, device, stream, link, None
    table = "CUPTI_ACTIVITY_KIND_RUNTIME"
    calls = {name: _API_VERSION.sub("", strings.get(name, "")) for (name,) in database.select("DISTINCT nameId", table)}
    for start, end, process, thread, link, name in database.select(f"{_ON_HOST}, correlationId, nameId", table):
        yield start, end, "runtime", calls[name], process, None, thread, link, None
    # A range that was open when the recording stopped has no end.
    closed = f"WHERE eventType IN ({_RANGE_TYPES}) AND end IS NOT NULL"
    for start, end, process, thread, text, name in database.select(f"{_ON_HOST}, text, textId", "NVTX_EVENTS", closed):
        yield named_range(start, end, str(text or strings.get(name, "")), process, thread)


def _read_report(path: Path) -> Trace:
    command = ["nsys", "export", "--type", "sqlite", "--output"]
    if not shutil.which("nsys"):
        line = shlex.join([*command, str(path.with_suffix(".sqlite")), str(path)])
        raise NotATrace(f"{path} is an Nsight report, and nsys is not installed. Where it is, run: {line}")
    with scratch_folder() as scratch:
        export = scratch / "export.sqlite"
        done = subprocess.run([*command, export, path], capture_output=True, text=True, errors="replace", check=False)
        if done.returncode or not export.is_file():
            raise NotATrace(f"nsys could not export {path}: {(done.stderr or done.stdout).strip()[-300:]}")
        with within_memory(export, MAX_DATABASE_GIB, f"the export of {path}"):
            return _read_export(export, path)


NSIGHT_EXPORT = database_reader(".sqlite", _read_export, "StringIds")
NSIGHT_REPORT = TraceReader((".nsys-rep",), _read_report)
