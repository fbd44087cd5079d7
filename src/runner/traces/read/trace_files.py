"""Which files of a folder or an archive are traces, and whose."""

import re
from dataclasses import dataclass
from pathlib import Path

from runner.errors import Refused
from runner.formats import archives
from runner.formats.files import walk
from runner.traces.read.other_formats import about_other_format
from runner.traces.read.registry import READERS, SUFFIXES, reader_for
from runner.traces.trace import NotATrace, TraceReader

_ASCEND_TRACE = "trace_view.json"
_ASCEND_DATABASE = "ascend_pytorch_profiler*.db"
_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True)
class TraceFiles:
    # Each candidate with the rank that its path names, if any.
    ranks: dict[Path, int | None]
    # A message for each entry that cannot be read.
    unreadable: list[str]
    everything: list[Path]

    def by_format(self, problems: list[str]) -> list[list[Path]]:
        """The best format first. `problems` gets a message for each file that is too damaged to have one."""
        files: dict[TraceReader, list[Path]] = {reader: [] for reader in READERS}
        for path in self.ranks:
            try:
                files[reader_for(path)].append(path)
            except NotATrace as refusal:
                problems.append(str(refusal))
        return [paths for paths in files.values() if paths]

    def refusal(self, source: Path, cause: str) -> Refused:
        """For when none of the candidates is a trace."""
        other = about_other_format(self.everything)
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
    for trace in (_ASCEND_TRACE, _ASCEND_DATABASE):
        ascend = {file.parents[1] for file in files if file.match(trace) and "ASCEND" in file.parent.name}
        files = [file for file in files if file.match(trace) or ascend.isdisjoint(file.parents)]
    # A trace that was unpacked beside its archive is one trace.
    return [file for file in files if file.suffix != ".gz" or not file.with_suffix("").is_file()]


def _rank_from_path(file: Path, root: Path) -> int | None:
    if file.name == _ASCEND_TRACE or file.match(_ASCEND_DATABASE):
        for info in file.parent.parent.glob("profiler_info_*.json"):
            if (number := info.stem.rpartition("_")[2]).isdecimal():
                return int(number)
    found = _RANK_IN_NAME.findall(str(file.relative_to(root)))
    return int(found[-1]) if found else None
