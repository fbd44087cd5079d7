"""The database of Ascend's profiler. Compute and communication are counted as in the vendor's own step table."""

import functools
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from runner.traces.read.chrome import as_inputs
from runner.traces.read.rows import Database, Row, database_reader, opened, trace_of
from runner.traces.trace import Inputs, Message, Source, Trace

# A file holds one process, whose id some tables give as inside its container and others as outside.
_PROCESS = 0
# Some versions store times as text.
_TIMES = "CAST(startNs AS INTEGER), CAST(endNs AS INTEGER)"
_OPERATOR, _PYTHON_FRAME = 50001, 50003
_RUNS_A_COLLECTIVE = re.compile(r"^hcom_|AicpuKernel$")


def _read(path: Path) -> Trace:
    with opened(path) as database:
        strings = {number: str(text) for number, text in database.select("id, value", "STRING_IDS")}
        rows = chain.from_iterable(part(database, strings) for part in (_device_work, _launches, _host_events))
        trace = trace_of(rows, Source(path), "ProfilerActivity.NPU")
        # The device's name is not taken: "Ascend910B" stands for several chips with different peaks.
        ranks = [rank for (rank,) in database.select("DISTINCT rankId", "RANK_DEVICE_MAP", "WHERE rankId >= 0")]
        if len(ranks) == 1 and type(ranks[0]) is int:
            trace.source.distributed = {"rank": ranks[0]}
        # These columns have had two spellings, in the same order.
        memory = [
            (int(time), int(allocated), 1)
            for component, time, allocated, *_ in database.select("*", "MEMORY_RECORD")
            if strings.get(component) == "PTA" and time is not None and allocated is not None
        ]
    trace.memory = np.array(memory, np.int64).reshape(-1, 3)
    return trace


def _device_work(database: Database, strings: dict[int, str]) -> Iterator[Row]:
    """Kernels and collectives. The other tasks are waits, copies and parts of collectives."""
    columns = f"{_TIMES}, info.name, deviceId, streamId, contextId, connectionId"
    tasks = database.select(columns, "COMPUTE_TASK_INFO", "AS info JOIN TASK USING (globalTaskId)")
    # The parts of a task run side by side on its stream, each in a context of its own.
    for start, end, name, device, stream, context, link in tasks:
        if not _RUNS_A_COLLECTIVE.search(strings.get(name, "")):
            yield start, end, "kernel", strings.get(name, ""), _PROCESS, device, f"{stream} {context}", link, None
    if "COMMUNICATION_OP" not in database.tables:
        return
    types = dict(database.select("id, name", "ENUM_HCCL_DATA_TYPE"))
    its_tasks = "WHERE connectionId IN (SELECT connectionId FROM COMMUNICATION_OP)"
    devices = dict(database.select("connectionId, deviceId", "TASK", its_tasks))
    (default,) = next(database.select("deviceId", "TASK", "LIMIT 1"), (0,))
    columns = f"{_TIMES}, opName, connectionId, groupName, count, dataType"
    for start, end, name_id, link, group_id, elements, dtype in database.select(columns, "COMMUNICATION_OP"):
        # The rest of the name is a counter.
        name = strings.get(name_id, "").partition("__")[0]
        group = strings.get(group_id, "")
        message = Message(name, elements if type(elements) is int else None, str(types.get(dtype, "")), None, group)
        yield start, end, "collective", name, _PROCESS, devices.get(link, default), group, link, message


def _launches(database: Database, strings: dict[int, str]) -> Iterator[Row]:
    """Ascend launches from a thread of its own. Where the operator is known, its start counts as the launch."""
    launches = {}
    for start, end, name, thread, link in database.select(f"{_TIMES}, name, globalTid, connectionId", "CANN_API"):
        text = strings.get(name, "")
        if text == "launch" or text.startswith("aclrtSynchronize"):
            launches[link] = (start, end, "runtime", text, _PROCESS, None, thread, link, None)
    if "CONNECTION_IDS" in database.tables:
        joined = f"AS api JOIN CONNECTION_IDS AS ids ON ids.id = api.connectionId WHERE type = {_OPERATOR}"
        for start, _, thread, link in database.select(f"{_TIMES}, globalTid, ids.connectionId", "PYTORCH_API", joined):
            if link not in launches or launches[link][3] == "launch":
                launches[link] = (start, start, "runtime", "launch", _PROCESS, None, thread, link, None)
    yield from launches.values()


def _host_events(database: Database, strings: dict[int, str]) -> Iterator[Row]:
    @functools.cache
    def inputs(shapes: int | None, types: int | None) -> Inputs | None:
        return None if shapes is None else as_inputs(strings.get(shapes), strings.get(types or -1), None)

    columns = f"{_TIMES}, name, globalTid, inputShapes, inputDtypes"
    for kind, category in ((_OPERATOR, "cpu_op"), (_PYTHON_FRAME, "python_function")):
        for start, end, name, thread, shapes, types in database.select(columns, "PYTORCH_API", f"WHERE type = {kind}"):
            yield start, end, category, strings.get(name, ""), _PROCESS, None, thread, None, inputs(shapes, types)
    for start, end, thread in database.select(f"{_TIMES}, globalTid", "GC_RECORD"):
        yield start, end, "gc", "Python GC", _PROCESS, None, thread, None, None
    if not any(text.startswith("ProfilerStep#") for text in strings.values()):
        for start, end, number in database.select(f"{_TIMES}, id", "STEP_TIME"):
            yield start, end, "user_annotation", f"ProfilerStep#{number}", _PROCESS, None, 0, None, None


ASCEND_DATABASE = database_reader(".db", _read, "STRING_IDS")
