"""Small files of Nsight Systems and rocprofv3, with the tables and columns that their readers use."""

import itertools
import json
import sqlite3
from contextlib import closing

US = 1000
_ON_DEVICE = "start, end, globalPid, deviceId, streamId, correlationId"


def write_database(path, tables):
    """`tables` has rows by "name(columns)"."""
    with closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            marks = ",".join("?" * (table.count(",") + 1))
            database.executemany(f"INSERT INTO {table.partition('(')[0]} VALUES ({marks})", rows)
    return path


def step_starts(steps):
    return [(step + 1) * 1000 * US for step in range(steps)]


def nsight(path, steps=4, step_name="step {}", processes=(7,), products=1, **more):
    """A step of 1,000 µs: products for 600 µs, then an all-reduce of 100 µs. Each process has its GPU as device 0."""
    kernels, calls, ranges = [], [], []
    # When each kernel is launched, starts and ends, and its name.
    length = 600 * US // products
    work = [(20 * US + 9 * n, 100 * US + n * length, 100 * US + (n + 1) * length, 1) for n in range(products)]
    work.append((50 * US, 700 * US, 800 * US, 2))
    for pid in processes:
        process, links = 1 << 48 | pid << 24, itertools.count()
        for step, start in enumerate(step_starts(steps)):
            for (launch, begin, end, name), link in zip(work, links, strict=False):
                kernels.append((start + begin, start + end, process, 0, 7, link, name))
                calls.append((start + launch, start + launch + 3, process | pid, link, 3))
                if name == 1:
                    text = f"aten::mm, seq = {link}, op_id = {link}, sizes = [[8, 16], [16, 4]], input_op_ids = [(0,0)]"
                    ranges.append((start + launch - 2, start + launch + 5, 59, process | pid, text, None))
            for begin, end, text in ((0, 990, step_name.format(step)), (900, 950, "step")):
                ranges.append((start + begin * US, start + end * US, 59, process | pid, text, None))
    tables = {
        "StringIds(id, value)": [(1, "gemm"), (2, "ncclDevKernel_AllReduce_Sum"), (3, "cudaLaunchKernel_v7000")],
        f"CUPTI_ACTIVITY_KIND_KERNEL({_ON_DEVICE}, demangledName)": kernels,
        "CUPTI_ACTIVITY_KIND_RUNTIME(start, end, globalTid, correlationId, nameId)": calls,
        "NVTX_EVENTS(start, end, eventType, globalTid, text, textId)": ranges,
        "TARGET_INFO_GPU(name, computeMajor)": [("NVIDIA H100 80GB HBM3", 9)],
    }
    return write_database(path, {**tables, **{f"{name}({_ON_DEVICE})": rows for name, rows in more.items()}})


def rocprof_database(path):
    """The same steps. The real file has views where this has tables."""
    kernels, regions = [], []
    for step, start in enumerate(step_starts(4)):
        for link, name, begin, end in ((2 * step, "gemm", 100, 700), (2 * step + 1, "rcclAllReduce", 700, 800)):
            kernels.append((start + begin * US, start + end * US, name, 7, 0, 0, 1, link))
            regions.append((start + link, start + link + 1, "hipLaunchKernel", 7, 7, link, "HIP_RUNTIME_API_EXT", "{}"))
        message = json.dumps({"message": f"iteration_{step}"})
        regions.append((start, start + 990 * US, "roctxThreadRangeA", 7, 7, 99, "MARKER_CORE_RANGE_API", message))
    agents = "dst_agent_type, dst_agent_type_index, src_agent_type, src_agent_type_index"
    return write_database(
        path,
        {
            "rocpd_kernel_dispatch(id)": [],
            "rocpd_info_agent(type, product_name)": [("CPU", "AMD EPYC"), ("GPU", "AMD Instinct MI300X")],
            "kernels(start, end, name, pid, agent_type_index, stream_id, queue_id, stack_id)": kernels,
            "regions(start, end, name, pid, tid, stack_id, category, extdata)": regions,
            f"memory_copies(start, end, name, pid, stream_id, stack_id, {agents})": [
                (1050 * US, 1100 * US, "MEMORY_COPY_DEVICE_TO_HOST", 7, 0, 50, "CPU", 1, "GPU", 0)
            ],
        },
    )


def rocprof_json(path):
    def record(start, end, link, **more):
        times = {"start_timestamp": start, "end_timestamp": end}
        return {**times, "correlation_id": {"internal": link}, "thread_id": 7, **more}

    records = {"kernel_dispatch": [], "hip_api": [], "marker_api": []}
    for step, start in enumerate(step_starts(4)):
        for link, kernel, begin, end in ((2 * step, 1, 100, 700), (2 * step + 1, 2, 700, 800)):
            dispatch = {"agent_id": {"handle": 31}, "queue_id": {"handle": 1}, "kernel_id": kernel}
            records["kernel_dispatch"].append(
                record(start + begin * US, start + end * US, link, dispatch_info=dispatch)
            )
            records["hip_api"].append(record(start + link, start + link + 1, link))
        records["marker_api"].append(record(start, start + 990 * US, 100 + step))
    agents = {"src_agent_id": {"handle": 31}, "dst_agent_id": {"handle": 30}}
    records["memory_copy"] = [record(1050 * US, 1100 * US, 50, kind=1, **agents)]
    process = {
        "metadata": {"pid": 7},
        "agents": [
            {"id": {"handle": 30}, "type": 1},
            {"id": {"handle": 31}, "type": 2, "product_name": "AMD Instinct MI300X"},
        ],
        "strings": {
            "buffer_records": [{"operations": ["hipLaunchKernel"]}, {"operations": ["MEMORY_COPY_DEVICE_TO_HOST"]}],
            "marker_api": [{"key": 100 + step, "value": "train_step"} for step in range(4)],
        },
        "kernel_symbols": [{"kernel_id": 1, "kernel_name": "gemm"}, {"kernel_id": 2, "kernel_name": "rcclAllReduce"}],
        "buffer_records": records,
    }
    path.write_text(json.dumps({"rocprofiler-sdk-tool": [process]}))
    return path
