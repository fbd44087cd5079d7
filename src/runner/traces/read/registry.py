"""Every trace format that we read or only know, and which files of a folder or an archive are traces, and whose."""

import re
from dataclasses import dataclass
from pathlib import Path

from runner.errors import Refused, refusing
from runner.formats import archives
from runner.formats.files import walk
from runner.traces.read.ascend_database import ASCEND_DATABASE
from runner.traces.read.chrome import CHROME
from runner.traces.read.nsight import NSIGHT_EXPORT, NSIGHT_REPORT
from runner.traces.read.rocprof import ROCPROF_DATABASE, ROCPROF_JSON
from runner.traces.trace import NotATrace, TraceReader

# A folder often has one run in several formats. The first of these that it has is read.
READERS = (CHROME, ASCEND_DATABASE, NSIGHT_EXPORT, NSIGHT_REPORT, ROCPROF_DATABASE, ROCPROF_JSON)
SUFFIXES = tuple(dict.fromkeys(suffix for reader in READERS for suffix in reader.suffixes))
_ASCEND_TRACE_FILE = "trace_view.json"
_ASCEND_DATABASE_FILE = "ascend_pytorch_profiler*.db"
_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})", re.IGNORECASE)
_FROM_TORCH = "record the program with job=profile_script, or export a trace from torch.profiler"
_ASCEND = "torch_npu.profiler.profiler.analyse makes trace_view.json or ascend_pytorch_profiler.db from it"
# Those that we do not read: what their files are called, what they hold at or near their start, and the way out.
_OTHER_FORMATS = {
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


def reader_for(path: Path) -> TraceReader:
    """A file that the user names may have any name, and torch's own format is then the likeliest."""
    with refusing(f"cannot read {path}", OSError):
        by_content = [reader for reader in READERS if reader.recognises and reader.recognises(path)]
    by_name = [reader for reader in READERS if not reader.recognises and path.name.endswith(reader.suffixes)]
    return [*by_content, *by_name, CHROME][0]


@dataclass(frozen=True)
class TraceFiles:
    # Each candidate with the rank that its path names, if any.
    ranks: dict[Path, int | None]
    # A message for each entry that cannot be read.
    unreadable: list[str]
    everything: list[Path]

    def by_format(self, problems: list[str]) -> dict[TraceReader, list[Path]]:
        """The best format first. `problems` gets a message for each file that is too damaged to have one."""
        files: dict[TraceReader, list[Path]] = {reader: [] for reader in READERS}
        for path in self.ranks:
            try:
                files[reader_for(path)].append(path)
            except NotATrace as refusal:
                problems.append(str(refusal))
        return {reader: paths for reader, paths in files.items() if paths}

    def refusal(self, source: Path, cause: str) -> Refused:
        """For when none of the candidates is a trace."""
        other = _about_other_format(self.everything)
        if other is None and source.is_file() and self.everything == [source]:
            return Refused(cause)
        return Refused("; ".join([f"{source} holds no trace: {other or cause}", *self.unreadable[:1]]))


def find_traces(source: Path, scratch: Path) -> TraceFiles:
    """Archives are unpacked into `scratch`, also those in a folder that has no trace beside them."""
    if not source.is_dir() and not archives.is_archive(source):
        return TraceFiles({source: _rank_from_path(source, source.parent)}, [], [source])
    everything, unreadable = walk(source) if source.is_dir() else ([], [])
    files, root = _traces_among(everything), source.parent
    packed = [file for file in everything if file.name.endswith(archives.SUFFIXES)] if source.is_dir() else [source]
    if files:
        unreadable += [f"{file} is an archive beside other traces; name it alone to read it" for file in packed]
    elif packed:
        for archive in packed:
            archives.unpack(archive, scratch / archive.relative_to(root), (*SUFFIXES, ".csv"))
        everything, root = [*everything, *walk(scratch / source.name)[0]], scratch
        files = _traces_among(everything)
    found = TraceFiles({file: _rank_from_path(file, root) for file in files}, unreadable, everything)
    if not files:
        raise found.refusal(source, f"it has no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file")
    return found


def _traces_among(everything: list[Path]) -> list[Path]:
    files = [file for file in everything if file.name.endswith(SUFFIXES)]
    # Ascend leaves many other files around its trace, some of them copies of its events.
    for trace in (_ASCEND_TRACE_FILE, _ASCEND_DATABASE_FILE):
        ascend = {file.parents[1] for file in files if file.match(trace) and "ASCEND" in file.parent.name}
        files = [file for file in files if file.match(trace) or ascend.isdisjoint(file.parents)]
    # A trace that was unpacked beside its archive is one trace.
    return [file for file in files if file.suffix != ".gz" or not file.with_suffix("").is_file()]


def _rank_from_path(file: Path, root: Path) -> int | None:
    if file.name == _ASCEND_TRACE_FILE or file.match(_ASCEND_DATABASE_FILE):
        for info in file.parent.parent.glob("profiler_info_*.json"):
            if (number := info.stem.rpartition("_")[2]).isdecimal():
                return int(number)
    found = _RANK_IN_NAME.findall(str(file.relative_to(root)))
    return int(found[-1]) if found else None


def _about_other_format(files: list[Path]) -> str | None:
    """For files of which none is a trace that we read."""
    starts = {}
    for file in files[:200]:
        with file.open("rb") as content:
            starts[file] = content.read(_START_BYTES)
    for kind, (name, marker, way_out) in _OTHER_FORMATS.items():
        for file in files:
            if (name and re.search(name, file.name)) or (marker and re.search(marker, starts.get(file, b""))):
                return f"{file.name} is {kind}, which is not read; {way_out}"
    return None
