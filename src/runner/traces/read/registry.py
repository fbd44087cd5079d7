"""Every trace format that can be read."""

from pathlib import Path

from runner.errors import Refused
from runner.traces.read.ascend_database import ASCEND_DATABASE
from runner.traces.read.chrome import CHROME
from runner.traces.read.nsight import NSIGHT_EXPORT, NSIGHT_REPORT
from runner.traces.read.rocprof import ROCPROF_DATABASE, ROCPROF_JSON
from runner.traces.trace import Trace, TraceReader

# A folder often has one run in several formats. The first of these that it has is read.
READERS = (CHROME, ASCEND_DATABASE, NSIGHT_EXPORT, NSIGHT_REPORT, ROCPROF_DATABASE, ROCPROF_JSON)
SUFFIXES = tuple(dict.fromkeys(suffix for reader in READERS for suffix in reader.suffixes))


def reader_for(path: Path) -> TraceReader:
    """A file that the user names may have any name, and torch's own format is then the likeliest."""
    try:
        by_content = [reader for reader in READERS if reader.recognises and reader.recognises(path)]
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from error
    by_name = [reader for reader in READERS if not reader.recognises and path.name.endswith(reader.suffixes)]
    return [*by_content, *by_name, CHROME][0]


def read_trace(path: Path) -> Trace:
    return reader_for(path).read(path)
