"""Whole commands under `exec` against the plain ones: with one request, and with many.

python benchmarks/whole_commands.py CACHE PAIRS [PROGRAM ...]

The programs are those of `library_program.py`, whose libraries must be installed with their bytecode. Each is warmed
with default settings on other inputs. `no_bytecode` times one request where no library has any.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from library_program import PROGRAMS
from measuring import RUNNER

PROGRAM = Path(__file__).with_name("library_program.py")
WARMED_REQUESTS = 60
MANY_REQUESTS = 200


def run(command, **options):
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL, **options)
    return time.perf_counter() - started, done.stdout


def warm(arguments, cache, **options):
    with tempfile.TemporaryDirectory() as folder:
        words = ["job=warm_program", f"warm.script={PROGRAM}", f"warm.cache_dir={cache}", "--", *arguments]
        seconds, _ = run([*RUNNER, *words], cwd=folder, **options)
        return seconds, json.loads(Path(folder, "outputs/latest/result.json").read_text())


def speedups(arguments, cache, pairs, **options):
    """Of the whole command and of its steady work: the medians of pairs, in which the two ways take turns to start."""
    plain = [sys.executable, PROGRAM, *arguments]
    commands = {"plain": plain, "exec": [*RUNNER, "exec", "--cache-dir", cache, "--", *plain]}
    whole = []
    steady = []
    for pair in range(pairs):
        runs = {way: run(commands[way], **options) for way in sorted(commands, reverse=pair % 2)}
        printed = {way: json.loads(out.splitlines()[-1]) for way, (_, out) in runs.items()}
        answers = zip(printed["plain"]["answers"], printed["exec"]["answers"], strict=True)
        if not all(math.isclose(*both, rel_tol=1e-3) for both in answers):
            sys.exit(f"{arguments[0]} gives other results under exec")
        whole.append(runs["plain"][0] / runs["exec"][0])
        steady.append(printed["plain"]["steady_s"] / printed["exec"]["steady_s"])
    return statistics.median(whole), statistics.median(steady)


def measure(name, cache, pairs):
    warm_s, result = warm([name, "0", str(WARMED_REQUESTS)], cache)
    one, _ = speedups([name, "1", "1"], cache, pairs)
    many, steady = speedups([name, "1", str(MANY_REQUESTS)], cache, pairs)
    print(f"{name}: one request {one:.2f}x; {MANY_REQUESTS} requests {many:.2f}x; steady {steady:.2f}x")
    print(f"  warmed in {warm_s:.0f} s: speed-up {result['speedup']}, break-even at {result['break_even_calls']} calls")
    for module, network in result["networks"].items():
        print(f"  {module}: {network['engine'] or network['why_eager']}")


def without_bytecode(cache, pairs):
    with tempfile.TemporaryDirectory() as empty:
        variables = {**os.environ, "PYTHONPYCACHEPREFIX": empty, "PYTHONDONTWRITEBYTECODE": "1"}
        warm(["torch_geometric", "0", "1"], cache, env=variables)
        whole, _ = speedups(["torch_geometric", "1", "1"], cache, pairs, env=variables)
    print(f"no bytecode: one request {whole:.2f}x")


if __name__ == "__main__":
    for program in sys.argv[3:] or [*PROGRAMS, "no_bytecode"]:
        cache_dir = Path(sys.argv[1], program).absolute()
        if program == "no_bytecode":
            without_bytecode(cache_dir, int(sys.argv[2]))
        else:
            measure(program, cache_dir, int(sys.argv[2]))
