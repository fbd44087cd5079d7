"""Small traces whose right answers can be worked out by hand."""

import json
import tempfile
from pathlib import Path

from support import read_table

from runner.stages.profile.analysis import Analysis
from runner.stages.profile.capture.run_training import Facts
from runner.stages.profile.findings import add_findings
from runner.stages.profile.tables import write_tables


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


def launched(name, at, start, length, correlation, operator="aten::op", category="kernel", **args):
    """An operator at `at` whose kernel runs from `start`."""
    inputs = {key: args.pop(key) for key in ("Input Dims", "Input type", "Concrete Inputs") if key in args}
    return [
        event("cpu_op", operator, at, 10, **inputs),
        event("cuda_runtime", "cudaLaunchKernel", at + 1, 5, correlation=correlation),
        event(category, name, start, length, correlation=correlation, **args),
    ]


def mark(number, start, length):
    return event("user_annotation", f"ProfilerStep#{number}", start, length)


def analyse(path):
    """The result, with its tables by their names as `tables`."""
    with tempfile.TemporaryDirectory() as scratch:
        analysis = Analysis(path, Path(scratch))
        result = analysis.result()
        add_findings(result, analysis, Facts())
        write_tables(analysis, result, Path(scratch))
        result.tables = {file.stem: read_table(file) for file in Path(scratch).glob("*.csv")}
    return result


def text(events, rank=None, indent=1, device=None):
    header = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": 4}}
    if device:
        header["deviceProperties"] = [{"id": 0, "name": device, "computeMajor": 9}]
    return json.dumps({**header, "traceEvents": events, "traceName": "x"}, indent=indent).encode()
