"""The log in which a program's processes count for their job."""

import signal
import subprocess
import sys

from runner.process.counts import CountLog, read_counts

COUNTS_AND_DIES = """
import os, pathlib, sys
from runner.process.counts import CountLog
log = CountLog(pathlib.Path(sys.argv[1]), sys.exit)
log.add(("both", None))
if os.fork():
    os.wait()
descriptors = len(os.listdir("/proc/self/fd"))
for size in [*range(5000), *range(5000)]:
    log.add(("shape", (1, size)), 5)
log.add(("both", None))
assert len(os.listdir("/proc/self/fd")) < descriptors + 10
os.kill(os.getpid(), 9)
"""


def test_killed_processes_lose_no_count_of_many_names(tmp_path):
    done = subprocess.run([sys.executable, "-c", COUNTS_AND_DIES, tmp_path], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")
    assert read_counts(tmp_path) == {("both", None): 3, **{("shape", (1, size)): 20 for size in range(5000)}}


def test_a_half_written_entry_is_left_out(tmp_path):
    log = CountLog(tmp_path, print)
    log.add(("whole",))
    log.add(("half",))
    with log.path.open("r+b") as file:
        file.seek(log.path.read_bytes().index(b"half"))
        file.write(bytes(2))
    assert read_counts(tmp_path) == {("whole",): 1}


def test_a_log_that_cannot_be_written_is_a_fault_unless_the_job_has_ended(tmp_path):
    faults = []
    CountLog(tmp_path / "removed", faults.append).add(("call",))
    assert not faults
    log = CountLog(tmp_path, faults.append)
    log.path.mkdir()
    log.add(("call",))
    assert len(faults) == 1
