"""The JSON and the database (rocpd) of rocprofv3."""

import gzip
import zlib
from pathlib import Path
from typing import IO

import msgspec

from runner.traces.read.rows import Row, TraceBuilder, holding, named_range, opened
from runner.traces.trace import NotATrace, Trace, TraceReader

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
    builder = TraceBuilder(path)
    for process in processes:
        _add_process(builder, process)
    return builder.finish(_HOW_TO_RECORD)


def _add_process(builder: TraceBuilder, process: _Process) -> None:
    pid, records = process.metadata.pid, process.buffer_records
    gpus = [agent for agent in process.agents if agent.type == _GPU]
    devices = {agent.id: number for number, agent in enumerate(gpus)}
    kernels = {
        symbol.kernel_id: symbol.formatted_kernel_name or symbol.kernel_name for symbol in process.kernel_symbols
    }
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

    builder.add(
        row(record, "kernel", kernels.get(info.kernel_id), devices.get(info.agent_id, 0), _stream(record, info))
        for record in records.kernel_dispatch
        if (info := record.dispatch_info)
    )
    builder.add(
        row(record, "gpu_memcpy", None, device, record.stream_id.handle)
        for record in records.memory_copy
        if (device := devices.get(record.dst_agent_id, devices.get(record.src_agent_id))) is not None
    )
    builder.add(row(record, "runtime", None, None, record.thread_id) for record in records.hip_api)
    builder.add(
        named_range(
            record.start_timestamp, record.end_timestamp, texts[record.correlation_id.internal], pid, record.thread_id
        )
        for record in records.marker_api
        if record.correlation_id.internal in texts
    )
    if records.kernel_dispatch and (first := records.kernel_dispatch[0].dispatch_info) and first.agent_id in devices:
        builder.source.device_name = gpus[devices[first.agent_id]].product_name


def _stream(record: _Record, dispatch: _Dispatch) -> str:
    """The stream is 0 where rocprofv3 does not know it, so the queue keeps kernels apart that run side by side."""
    return f"{record.stream_id.handle} {dispatch.queue_id.handle}"


def _read_database(path: Path) -> Trace:
    """Through the views that rocprofv3 stores, since the names of its tables differ from run to run."""
    builder = TraceBuilder(path)
    with opened(path) as database:
        kernels = "start, end, name, pid, agent_type_index, stream_id, queue_id, stack_id"
        builder.add(
            (start, end, "kernel", str(name), pid, device, f"{stream} {queue}", link, None)
            for start, end, name, pid, device, stream, queue, link in database.select(kernels, "kernels")
        )
        device_column = "IIF(dst_agent_type = 'GPU', dst_agent_type_index, src_agent_type_index)"
        copies = f"start, end, 'gpu_memcpy', name, pid, {device_column}, stream_id, stack_id, NULL"
        builder.add(database.select(copies, "memory_copies", "WHERE 'GPU' IN (dst_agent_type, src_agent_type)"))
        calls = "start, end, 'runtime', name, pid, NULL, tid, stack_id, NULL"
        builder.add(database.select(calls, "regions", "WHERE category LIKE 'HIP_RUNTIME%'"))
        ranges = "start, end, '' || IFNULL(JSON_EXTRACT(extdata, '$.message'), name), pid, tid"
        builder.add(
            named_range(*region) for region in database.select(ranges, "regions", "WHERE category LIKE 'MARKER%'")
        )
        for (name,) in database.select("product_name", "rocpd_info_agent", "WHERE type = 'GPU' LIMIT 1"):
            builder.source.device_name = name
    return builder.finish(_HOW_TO_RECORD)


ROCPROF_JSON = TraceReader((".json", ".json.gz"), _read_json, recognises=_is_json)
ROCPROF_DATABASE = TraceReader((".db",), _read_database, recognises=holding("rocpd_kernel_dispatch"))
