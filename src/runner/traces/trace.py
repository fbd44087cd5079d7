"""One trace as arrays, whatever format it was read from: a few dozen bytes for each event that takes time."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.errors import Refused

Ints = NDArray[Any]


class NotATrace(Refused):
    """A folder may hold other files beside its traces."""


@contextmanager
def within_memory(path: Path, max_gib: float, name: str | None = None) -> Iterator[None]:
    """For reading and analysing a file whose content is all held in memory."""
    if path.stat().st_size > max_gib * 2**30:
        raise Refused(f"{name or path} is larger than {max_gib:g} GiB, which is the limit; record a shorter time")
    try:
        yield
    except MemoryError:
        raise Refused(f"the memory ran out while reading {name or path}; record a shorter time") from None


@dataclass
class Source:
    """The file that a trace came from. This is kept after the trace's arrays are freed."""

    path: Path
    # Damaged events that could be repaired, and those that could not.
    repaired: int = 0
    lost: int = 0
    cut_off: bool = False
    # `rank` and `world_size`, if the file states them.
    distributed: dict[str, int] = field(default_factory=dict)
    # The first accelerator's name, and CUDA's major compute capability.
    device_name: str | None = None
    capability: int | None = None
    # Where the figures rest on a repair or leave something out.
    notes: list[str] = field(default_factory=list)


class Inputs(NamedTuple):
    """An operator's arguments. Each list has an entry for each of them, which is empty if nothing is known."""

    shapes: list[Any]
    types: list[str]
    values: list[str]


class Message(NamedTuple):
    collective: str
    elements: int | None
    dtype: str
    group_size: int | None
    group: str


@dataclass
class Trace:
    source: Source
    # Nanoseconds.
    start: Ints
    end: Ints
    # Indices into `labels` and `threads`.
    label: Ints
    thread: Ints
    # What a launch and its kernel share, or -1.
    link: Ints
    # Category and name; process and thread.
    labels: list[tuple[str, str]]
    threads: list[tuple[Any, Any]]
    processes: dict[Any, str]
    # Rows of time, bytes allocated, and the device's type (0 for the host).
    memory: Ints
    # For each row of `memory`: the address, the bytes taken or given back, and the thread.
    allocations: Ints | None = None
    # An index into `details`, or -1.
    detail: Ints | None = None
    details: list[Inputs | Message] = field(default_factory=list)
    # What a forward operator and its backward function share, or -1.
    sequence: Ints | None = None
    # For each thread, the rank that its events state. Merged files have that.
    thread_ranks: dict[int, int] = field(default_factory=dict)

    def select(self, events: Ints, records: Ints | slice = slice(None)) -> "Trace":
        """Some of its events, and some rows of its memory."""
        return replace(
            self,
            start=self.start[events],
            end=self.end[events],
            label=self.label[events],
            thread=self.thread[events],
            link=self.link[events],
            detail=None if self.detail is None else self.detail[events],
            sequence=None if self.sequence is None else self.sequence[events],
            memory=self.memory[records],
            allocations=None if self.allocations is None else self.allocations[records],
        )

    def memory_records(self) -> Ints:
        """Indices into `memory`, by time: the accelerator's rows if there are any, else the host's."""
        on_accelerator = np.flatnonzero(self.memory[:, 2] != 0)
        records = on_accelerator if len(on_accelerator) else np.arange(len(self.memory))
        return records[np.argsort(self.memory[records, 0], kind="stable")]

    def by_start(self, events: Ints) -> Ints:
        return events[np.argsort(self.start[events], kind="stable")]

    def name_of(self, event: int) -> str:
        return self.labels[int(self.label[event])][1]

    def named(self, pattern: re.Pattern[str], events: Ints) -> Ints:
        matches = np.zeros(len(self.labels), bool)
        used = np.flatnonzero(np.bincount(self.label[events]))
        matches[used] = [bool(pattern.search(self.labels[label][1])) for label in used]
        return np.asarray(events[matches[self.label[events]]])


@dataclass(frozen=True)
class TraceReader:
    # The endings of this format's file names.
    suffixes: tuple[str, ...]
    read: Callable[[Path], Trace]
    # Writes a repaired, gzipped copy of a damaged file. A format whose reader repairs nothing has none.
    write_repaired: Callable[[Path, Path], None] | None = None
    # For a format that shares its endings with others: whether a file is its own, going by the content.
    recognises: Callable[[Path], bool] | None = None
    max_gib: float = math.inf


class Role(IntEnum):
    """What an event is, across the profilers' generations and vendors."""

    OTHER = 0
    KERNEL = 1
    COLLECTIVE = 2
    COPY = 3
    LAUNCH = 4
    OPERATOR = 5
    HOST_COLLECTIVE = 6
    STEP = 7
    LOADER = 8
    OPTIMIZER = 9
    # Ascend's own summary of when its device computed and communicated.
    VENDOR_COMPUTE = 10
    VENDOR_COMMUNICATION = 11
    MODULE = 12
    PYTHON = 13
    GARBAGE_COLLECTION = 14
    COMPILING = 15


STEP_NAME = re.compile(r"ProfilerStep#(\d{1,18})")
MODULE_PREFIX = "nn.Module: "
# NCCL and its relatives, DeepEP, symmetric memory, and the kernels of inference servers. Inductor names a fused kernel
# after the operators around it, and a warp's or block's all-reduce stays on its device.
_COLLECTIVE = re.compile(
    r"nccl|rccl|mscclpp|oneccl|xccl|deep_ep|dpsk::ep|multimem|nvshmem|userbuffers|cross_device_reduce|quickreduce"
    r"|^(?!triton_|.*(warp|block)_?all).*(all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all)",
    re.IGNORECASE,
)
_COMPILING = re.compile(
    r"(_compile\.compile_inner|entire_frame_compile|compile_fx\S*|dynamo|backend_compile).*\(dynamo_timed\)"
)
# ROCm 7.1 labels its copies as kernels.
_COPY_KERNEL = re.compile(r"__amd_rocclr_copyBuffer|MEMORY_COPY_")
_HOST_COLLECTIVE = re.compile(r"(gloo|nccl|hccl|xccl|mpi):|c10d::|_c10d_functional::|record_param_comms")
_ASCEND_NOT_WORK = re.compile(r"notify|event_|write value|memcpy|sdma|rdma|profiling_|reducesum\d|hcom_", re.IGNORECASE)
_HOST_CATEGORIES = ("cpu_op", "operator", "user_annotation")
# The categories in which an event's name does not matter.
_ROLE_OF_CATEGORY = {
    "collective": Role.COLLECTIVE,
    "gpu_user_annotation": Role.OTHER,
    **dict.fromkeys(("gpu_memset", "memset"), Role.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), Role.COPY),
    **dict.fromkeys(("cuda_runtime", "xpu_runtime", "privateuse1_runtime", "runtime"), Role.LAUNCH),
    **dict.fromkeys(("cuda_driver", "xpu_driver", "async_npu"), Role.LAUNCH),
}
ASCEND_PROCESSES = {"Ascend Hardware", "Overlap Analysis", "HCCL", "Communication", "CANN"}


def roles_of(trace: Trace) -> Ints:
    roles: Ints = np.array([_role(*label) for label in trace.labels], np.int8)[trace.label]
    # Ascend's device events have no category, and are recognised by their process.
    for process in ASCEND_PROCESSES & {*trace.processes.values()}:
        inside = np.array([trace.processes.get(pid) == process for pid, _ in trace.threads])[trace.thread]
        roles[inside] = np.array([_ascend_role(process, name) for _, name in trace.labels])[trace.label[inside]]
    return roles


def _role(category: str, name: str) -> Role:
    if category == "kernel":
        # A collective's name says so before its arguments, which may mention anything.
        is_collective = _COLLECTIVE.search(re.split("[<(]", name.replace("(anonymous namespace)", ""))[0])
        return Role.COLLECTIVE if is_collective else Role.COPY if _COPY_KERNEL.match(name) else Role.KERNEL
    if category in _ROLE_OF_CATEGORY:
        return _ROLE_OF_CATEGORY[category]
    if name.startswith(MODULE_PREFIX):
        return Role.MODULE
    if name in ("Python GC", "GC"):
        return Role.GARBAGE_COLLECTION
    if category == "python_function":
        return Role.PYTHON
    if category not in _HOST_CATEGORIES:
        return Role.OTHER
    if _COMPILING.match(name):
        return Role.COMPILING
    if STEP_NAME.fullmatch(name):
        return Role.STEP
    if name.startswith(("enumerate(DataLoader)#", "enumerate(DataPipe)#")):
        return Role.LOADER
    if name.startswith("Optimizer.step#"):
        return Role.OPTIMIZER
    if _HOST_COLLECTIVE.match(name):
        return Role.HOST_COLLECTIVE
    return Role.OTHER if category == "user_annotation" or name.endswith("(dynamo_timed)") else Role.OPERATOR


def _ascend_role(process: str, name: str) -> Role:
    if process == "Overlap Analysis":
        return {"Computing": Role.VENDOR_COMPUTE, "Communication": Role.VENDOR_COMMUNICATION}.get(name, Role.OTHER)
    if process == "Ascend Hardware":
        return Role.OTHER if _ASCEND_NOT_WORK.match(name) else Role.KERNEL
    if process == "CANN":
        return Role.LAUNCH if name == "Node@launch" else Role.OTHER
    return Role.COLLECTIVE if name.startswith("hcom_") else Role.OTHER
