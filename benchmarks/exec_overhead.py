"""What `exec` adds to a warmed convolution and to a program's start, against the same program without it.

python benchmarks/exec_overhead.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import RUNNER

ROUNDS = 7
# A result about as long as those in AMD's shipped find-dbs.
RESULT = ";".join(f"ConvSolverNumber{number}:0.0123456,0,miopenConvolutionFwdAlgoDirect" for number in range(4))
# The time of importing torch varies by more than the target, so it is taken out. Our hook is installed after it.
IMPORT_TORCH = """
import sys, time
if "runner" not in sys.orig_argv:
    started = time.time()
    import torch
    torch_s = time.time() - started
"""
# The first call is adapted, so the start includes reading the find-db and building the index.
PROGRAM = """
import json, sys, time, torch, sitecustomize
torch.set_num_threads(1)
with torch.inference_mode():
    torch.conv2d(torch.ones(1, 3, 31, 31), torch.ones(16, 3, 3, 3), None, 2, 1)
    start_s = time.time() - float(sys.argv[1]) - sitecustomize.torch_s
    source, weight = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        for _ in range(1000):
            torch.conv2d(source, weight)
        times.append((time.perf_counter() - start) / 1000)
print(json.dumps([start_s, min(times)]))
"""


def measure(prefix):
    """Seconds until the first result, without importing torch, and seconds for a later call."""
    command = [*prefix, sys.executable, "-c", PROGRAM, str(time.time())]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    with tempfile.TemporaryDirectory() as folder:
        plan = [*RUNNER, "job=warm_mineru", "device=rocm", "warm.mode=coverage", "hydra.run.dir=plan"]
        subprocess.run(plan, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        keys = Path(folder, "plan/conv_problems.txt").read_text().split()
        find_db = Path(folder, "find-db.txt")
        find_db.write_text(
            "".join(f"{key}={RESULT}\n" for key in [*keys, "1-2-2-1x1-1-2-2-1-0x0-1x1-1x1-0-NCHW-FP32-F"])
        )
        Path(folder, "sitecustomize.py").write_text(IMPORT_TORCH)
        os.environ["PYTHONPATH"] = folder
        prefix = [*RUNNER, "exec", "--cache-dir", folder, "--find-db", find_db, "--"]
        rounds = [(measure([]), measure(prefix)) for _ in range(ROUNDS)]
    plain, adapted = ([min(part) for part in zip(*side, strict=True)] for side in zip(*rounds, strict=True))
    start_s, exec_start_s = plain[0], adapted[0]
    print(
        f"start with {len(keys):,} lines, torch's import left out: "
        f"{start_s:.2f} s plain, {exec_start_s:.2f} s under exec, "
        f"{exec_start_s / start_s:.2f}x, {exec_start_s - start_s:+.2f} s (target 0.5)"
    )
    print(
        f"a tiny warmed convolution: {plain[1] * 1e6:.1f} µs plain, {adapted[1] * 1e6:.1f} µs under exec, "
        f"{adapted[1] / plain[1]:.1f}x, {(adapted[1] - plain[1]) * 1e6:+.1f} µs (target 20)"
    )


if __name__ == "__main__":
    main()
