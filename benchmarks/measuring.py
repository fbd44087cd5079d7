"""A whole command's wall time and memory."""

import contextlib
import subprocess
import sys
import time

import psutil

RUNNER = [sys.executable, "-m", "runner"]


def seconds_and_mib(command, cwd=None, env=None):
    """Memory is the peak of the process tree's summed resident sizes, sampled every 20 ms."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.DEVNULL) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                peak = max(peak, sum(one.memory_info().rss for one in (root, *root.children(recursive=True))))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, peak / 2**20


def best_seconds(command, rounds, cwd=None):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        subprocess.run(command, cwd=cwd, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return min(times)
