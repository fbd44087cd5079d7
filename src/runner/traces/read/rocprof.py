"""The JSON and the database (rocpd) of rocprofv3."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from runner.traces.read.rows import Database, Row, database_reader, named_range, opened, trace_of
from runner.traces.trace import NotATrace, Source, Trace, TraceReader

_HOW_TO_RECORD = "rocprofv3 --runtime-trace"
_JSON_KEY = "rocprofiler-sdk-tool"
_GPU = 2


class _Handle(msgspec.Struct, frozen=True, gc=False):
    handle: int = 0


class _Correlation(msgspec.Struct, gc=False):
    internal: int


class _Dispatch(msgspec.Struct, gc=False):
    agent_id: _Handle
    queue_id: _Handle
    kernel_id: int


class _Record(msgspec.Struct, gc=False):
    start_timestamp: int
    end_timestamp: int
    correlation_id: _Correlation
    thread_id: int = 0
    kind: int = 0
    operation: int = 0
    stream_id: _Handle = _Handle()
    dispatch_info: _Dispatch | None = None
    src_agent_id: _Handle = _Handle()
    dst_agent_id: _Handle = _Handle()


class _Records(msgspec.Struct):
    kernel_dispatch: list[_Record] = []
    memory_copy: list[_Record] = []
    hip_api: list[_Record] = []
    marker_api: list[_Record] = []


class _Kind(msgspec.Struct):
    operations: list[str] = []


class _Text(msgspec.Struct):
    key: int
    value: str


class _Strings(msgspec.Struct):
    buffer_records: list[_Kind] = []
    marker_api: list[_Text] = []


class _Agent(msgspec.Struct):
    id: _Handle
    type: int
    product_name: str = ""


class _Symbol(msgspec.Struct):
    kernel_id: int = 0
    kernel_name: str = ""
    formatted_kernel_name: str = ""


class _Metadata(msgspec.Struct):
    pid: int


class _Process(msgspec.Struct):
    metadata: _Metadata
    agents: list[_Agent]
    strings: _Strings
    kernel_symbols: list[_Symbol]
    buffer_records: _Records


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def _is_json(path: Path) -> bool:
    try:
        with _open(path) as file:
            return f'"{_JSON_KEY}"'.encode() in file.read(100)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        # The reader of torch's traces says what is wrong with it.
        return False


def _read_json(path: Path) -> Trace:
    try:
        with _open(path) as file:
            text = file.read().decode("utf-8-sig", errors="replace")
        processes = msgspec.json.decode(text, type=dict[str, list[_Process]]).get(_JSON_KEY, [])
    except (msgspec.DecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NotATrace(f"{path} is from rocprofv3, but is damaged or cut off: {error}") from error
    source = Source(path)
    return trace_of((row for process in processes for row in _json_rows(process, source)), source, _HOW_TO_RECORD)


def _json_rows(process: _Process, source: Source) -> Iterator[Row]:
    """Also gives `source` the device's name."""
    pid = process.metadata.pid
    records = process.buffer_records
    symbols = process.kernel_symbols
    gpus = [agent for agent in process.agents if agent.type == _GPU]
    devices = {agent.id: number for number, agent in enumerate(gpus)}
    kernels = {kernel.kernel_id: kernel.formatted_kernel_name or kernel.kernel_name for kernel in symbols}
    texts = {text.key: text.value for text in process.strings.marker_api}
    operations = {
        (kind, operation): name
        for kind, names in enumerate(process.strings.buffer_records)
        for operation, name in enumerate(names.operations)
    }

    def row(record: _Record, category: str, name: str | None, device: int | None, thread: int | str) -> Row:
        name = name or operations.get((record.kind, record.operation), "")
        link = record.correlation_id.internal
        return record.start_timestamp, record.end_timestamp, category, name, pid, device, thread, link, None

    for record in records.kernel_dispatch:
        if info := record.dispatch_info:
            # The stream is 0 where rocprofv3 does not know it, so the queue keeps kernels apart that run side by side.
            stream = f"{record.stream_id.handle} {info.queue_id.handle}"
            yield row(record, "kernel", kernels.get(info.kernel_id), devices.get(info.agent_id, 0), stream)
    for record in records.memory_copy:
        if (device := devices.get(record.dst_agent_id, devices.get(record.src_agent_id))) is not None:
            yield row(record, "gpu_memcpy", None, device, record.stream_id.handle)
    for record in records.hip_api:
        yield row(record, "runtime", None, None, record.thread_id)
    for record in records.marker_api:
        if (text := texts.get(record.correlation_id.internal)) is not None:
            yield named_range(record.start_timestamp, record.end_timestamp, text, pid, record.thread_id)
    if records.kernel_dispatch and (first := records.kernel_dispatch[0].dispatch_info) and first.agent_id in devices:
        source.device_name = gpus[devices[first.agent_id]].product_name


def _read_database(path: Path) -> Trace:
    source = Source(path)
    with opened(path) as database:
        for (name,) in database.select("product_name", "rocpd_info_agent", "WHERE type = 'GPU' LIMIT 1"):
            source.device_name = name
        return trace_of(_database_rows(database), source, _HOW_TO_RECORD)


def _database_rows(database: Database) -> Iterator[Row]:
    """Through the views that rocprofv3 stores, since the names of its tables differ from run to run."""
    kernels = "start, end, name, pid, agent_type_index, stream_id, queue_id, stack_id"
    for start, end, name, pid, device, stream, queue, link in database.select(kernels, "kernels"):
        yield start, end, "kernel", str(name), pid, device, f"{stream} {queue}", link, None
    device_column = "IIF(dst_agent_type = 'GPU', dst_agent_type_index, src_agent_type_index)"
    copies = f"start, end, 'gpu_memcpy', name, pid, {device_column}, stream_id, stack_id, NULL"
    yield from database.select(copies, "memory_copies", "WHERE 'GPU' IN (dst_agent_type, src_agent_type)")
    calls = "start, end, 'runtime', name, pid, NULL, tid, stack_id, NULL"
    yield from database.select(calls, "regions", "WHERE category LIKE 'HIP_RUNTIME%'")
    ranges = "start, end, '' || IFNULL(JSON_EXTRACT(extdata, '$.message'), name), pid, tid"
    for region in database.select(ranges, "regions", "WHERE category LIKE 'MARKER%'"):
        yield named_range(*region)


ROCPROF_JSON = TraceReader((".json", ".json.gz"), _read_json, recognises=_is_json)
ROCPROF_DATABASE = database_reader(".db", _read_database, "rocpd_kernel_dispatch")
