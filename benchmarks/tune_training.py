"""A script's own steady step time under `exec --tuning`, against plain, beside what `tune_training` has reported.

All that the job offers is allowed, but bf16 only in its own case.

python benchmarks/tune_training.py [CASE ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import RUNNER

SCRIPT = Path(__file__).with_name("training_script.py")
CASES = {
    "minilm": ("minilm", []),
    "minilm_bf16": ("minilm", ["profile.allow=[bf16]"]),
    "slow_storage": ("slow_storage", []),
    "tuned": ("tuned", []),
}
PAIRS = 3


def measure(case, folder):
    work, settings = CASES[case]
    started = time.perf_counter()
    job = [*RUNNER, "job=tune_training", f"profile.script={SCRIPT}", *settings, "--", work]
    subprocess.run(job, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds, tuning = (
        time.perf_counter() - started,
        json.loads(Path(folder, "outputs/latest/result.json").read_text())["tuning"],
    )

    def step_s(*prefix):
        command = [*prefix, sys.executable, SCRIPT, work]
        return float(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL).split()[-1])

    allowed = [name for name in tuning["offered"] if name != "bf16"]
    consent = ["--allow", ",".join(allowed)] if allowed else []
    tuned = [*RUNNER, "exec", "--tuning", "outputs/latest", *consent, "--"]
    measured = statistics.median(step_s() / step_s(*tuned) for _ in range(PAIRS))
    reported = f"{tuning['speedup']:.2f}x reported, and {tuning['offered_speedup']:.2f}x with {tuning['offered']}"
    print(f"{case}: {measured:.2f}x measured with {allowed} allowed, {reported}; the job took {seconds:.0f} s")
    for trial in tuning["trials"]:
        print(f"  {trial['change']}: {trial['outcome']} {trial['speedup'] or ''} {trial['reason']}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, scratch)
