"""What each event of a trace is, across the profilers' generations and vendors."""

import re
from enum import IntEnum

import numpy as np

from runner.traces.intervals import Ints
from runner.traces.trace import Trace


class Role(IntEnum):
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
