"""Profiles that we do not read, and how to get one that we do."""

import re
from pathlib import Path

_FROM_TORCH = "record the program with job=profile_script, or export a trace from torch.profiler"
_ASCEND = "torch_npu.profiler.profiler.analyse makes trace_view.json or ascend_pytorch_profiler.db from it"
# For each format: what its files are called, what they begin with or hold near their start, and the way out.
_FORMATS = {
    "Ascend's summary database": (r"^analysis\.db$", None, "name ascend_pytorch_profiler.db, or their folder"),
    "Ascend's raw profile": (r"^(torch\.op_range|profiler_info.*\.json|sample\.json)$", None, _ASCEND),
    "a table or a Perfetto trace of rocprofv3": (
        r"_results\.pftrace$|_(kernel_trace|kernel_stats|hip_api_trace|agent_info)\.csv$",
        rb'"Kind","Agent_Id"',
        "record with --output-format rocpd or json",
    ),
    "an old or unfinished Nsight report": (r"\.(qdrep|qdstrm)$", None, "export it to SQLite with Nsight Systems"),
    "an Nsight Compute report": (r"\.ncu-rep$", None, _FROM_TORCH),
    "a Perfetto trace in its binary form": (r"\.(pftrace|perfetto-trace)$", None, _FROM_TORCH),
    "perhaps a memory snapshot": (r"\.(pickle|pkl)$", None, "name it alone, unpacked"),
    "an XLA profile": (r"\.xplane\.pb$", None, _FROM_TORCH),
    "a database of another tool": (None, rb"\ASQLite format 3", _FROM_TORCH),
}
_START_BYTES = 2**18


def about_other_format(files: list[Path]) -> str | None:
    """For files of which none is a trace that we read."""
    starts = {}
    for file in files[:200]:
        with file.open("rb") as content:
            starts[file] = content.read(_START_BYTES)
    for kind, (name, marker, way_out) in _FORMATS.items():
        for file in files:
            if (name and re.search(name, file.name)) or (marker and re.search(marker, starts.get(file, b""))):
                return f"{file.name} is {kind}, which is not read; {way_out}"
    return None
