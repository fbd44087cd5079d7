"""How often a comparison with a baseline is wrong: python benchmarks/profile_comparisons.py [RUNS]

A script is compared with itself while other processes come and go. Then, on the idle machine, it is made 25% slower.
"""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import RUNNER

SCRIPT = """
import sys, time, torch
slower = float(sys.argv[1])
net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512))
optimizer, batch = torch.optim.AdamW(net.parameters()), torch.randn(1024, 512)
while True:
    started = time.perf_counter()
    time.sleep(0.02)
    net(batch).square().mean().backward()
    optimizer.step()
    time.sleep(slower * (time.perf_counter() - started))
"""


def come_and_go(seed):
    chance = random.Random(seed)
    while True:
        until = time.monotonic() + chance.uniform(1, 10)
        while time.monotonic() < until:
            pass
        time.sleep(chance.uniform(1, 10))


def profile(folder, slower, baseline=None):
    words = ["job=profile_script", "profile.script=train.py", "device=cpu", f"profile.baseline={baseline or 'null'}"]
    subprocess.run([*RUNNER, *words, "--", str(slower)], cwd=folder, check=True, capture_output=True)
    run = Path(folder, "outputs/latest").resolve()
    return run, json.loads((run / "result.json").read_text())


def against_the_run_before(folder, runs):
    run, _ = profile(folder, 0)
    for _ in range(runs):
        run, result = profile(folder, 0, run)
        yield result


def describe(results):
    changes = [result["regression_pct"] for result in results]
    called = sum(not result["regression_low_pct"] <= 0 <= result["regression_high_pct"] for result in results)
    return f"called changed in {called} of {len(results)} runs; means from {min(changes):+.0f}% to {max(changes):+.0f}%"


def main(runs=20):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        with multiprocessing.Pool(os.cpu_count()) as others:
            others.map_async(come_and_go, range(os.cpu_count()), chunksize=1)
            print("the same script, busy:", describe(list(against_the_run_before(folder, int(runs)))))
        slower = [profile(folder, 0.25, profile(folder, 0)[0])[1] for _ in range(int(runs) // 2)]
        print("25% slower, idle:", describe(slower))


if __name__ == "__main__":
    main(*sys.argv[1:])
