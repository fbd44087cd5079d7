"""A script's own steady step time under `exec --tuning`, against plain, beside what `tune_training` has reported.

All that the job offers is allowed. `no bf16` leaves that change out, and `by hand` has the edits in the script.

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
CASES = ("minilm", "lora", "dropout_cnn", "slow_storage", "tuned")
HAVE_EDITS_BY_HAND = ("lora", "dropout_cnn")
PAIRS = 3


def measure(case, folder):
    started = time.perf_counter()
    plain = [sys.executable, SCRIPT, case]
    subprocess.run([*RUNNER, "tune", "--", *plain], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - started
    tuning = json.loads(Path(folder, "outputs/latest/result.json").read_text())["tuning"]

    def under_exec(allow):
        consent = ["--allow", ",".join(allow)] if allow else []
        return [*RUNNER, "exec", "--tuning", "outputs/latest", *consent, "--", *plain]

    def step_s(command):
        return float(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL).split()[-1])

    ways = {"plain": plain}
    if tuning["kept"]:
        ways["kept"] = under_exec([])
    if tuning["offered"]:
        ways["offered"] = under_exec(tuning["allow"])
    if "bf16" in tuning["allow"] and len(tuning["allow"]) > 1:
        ways["no bf16"] = under_exec([name for name in tuning["allow"] if name != "bf16"])
    if case in HAVE_EDITS_BY_HAND:
        ways["by hand"] = [*plain, "by_hand"]
    rounds = [{way: step_s(command) for way, command in ways.items()} for _ in range(PAIRS * (len(ways) > 1))]
    print(f"{case}: the job took {seconds:.0f} s, kept {tuning['kept']} and offered {tuning['offered']}")
    for way in list(ways)[1:]:
        text = f"  {way}: {statistics.median(times['plain'] / times[way] for times in rounds):.2f}x"
        if name := {"kept": "speedup", "offered": "offered_speedup"}.get(way):
            text += f"; reported {tuning[name]:.2f}x ({tuning[f'{name}_low']:.2f} to {tuning[f'{name}_high']:.2f})"
        print(text)
    for trial in tuning["trials"]:
        if trial["expected_pct"]:
            print(f"  {trial['change']}: {trial['outcome']} {trial['speedup'] or ''} {trial['reason']}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, scratch)
