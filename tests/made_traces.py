"""Small traces whose right answers can be worked out by hand."""

import json


def event(cat, name, ts, dur, **args):
    on_device = cat in ("kernel", "gpu_memcpy", "gpu_memset")
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 0 if on_device else 7,
        "tid": 7,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def steps(count=2, loading=0, comm=0, kernel=9000, first=0):
    """Each step loads, launches one kernel, and then communicates."""
    events, length = [], loading + 100 + kernel + comm
    for index in range(first, first + count):
        start = index * length
        events += [
            event("user_annotation", f"ProfilerStep#{index}", start, length),
            event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start, loading),
            event("cpu_op", "aten::linear", start + loading, 90),
            event("cpu_op", "aten::addmm", start + loading + 10, 70),
            event("cuda_runtime", "cudaLaunchKernel", start + loading + 20, 20, correlation=index),
            event("kernel", "gemm", start + loading + 100, kernel, correlation=index),
        ]
        events += [event("kernel", "ncclDevKernel_AllReduce(x)", start + length - comm, comm)] if comm else []
    return events


def text(events, rank=None, indent=1):
    header = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": 4}}
    return json.dumps({**header, "traceEvents": events, "traceName": "x"}, indent=indent).encode()
