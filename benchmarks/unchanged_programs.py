"""The steady time of ordinary programs under `exec`, against eager and against each engine set up by hand.

python benchmarks/unchanged_programs.py CACHE [PROGRAM ...]

It needs sentence-transformers and torchvision, and downloads seven models. All ways stay loaded and take turns.
`products` cannot be made faster: it is warmed on an idle and on a busy machine, and no run may claim a speed-up.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import direct_engines
from measuring import RUNNER

PROGRAM = Path(__file__).with_name("ordinary_program.py")
PROGRAMS = ("sentences", "reranker", "long_texts", "entities", "letters", "images", "resnet50", "speech", "products")
ROUNDS = 7


def warm(name, cache, scratch, program=PROGRAM, settings=()):
    words = ["job=warm_program", f"warm.script={program}", f"warm.cache_dir={cache}", *settings, "--", name]
    subprocess.run([*RUNNER, *words], cwd=scratch, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return json.loads(Path(scratch, "outputs/latest/result.json").read_text())


def under_exec(result, report, plain):
    """With the consent that the warm job has asked for."""
    consent = [f"--allow={name}" for name in result["allow"]]
    return [*RUNNER, "exec", "--cache-dir", result["cache_dir"], *consent, "--report", report, "--", *plain]


def start(command, log):
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
    process.stdout.readline()
    return process


def one_round(process, number):
    print(number, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def take_turns(commands, count, scratch):
    with Path(scratch, "errors.log").open("w+") as log:
        processes = {way: start(command, log) for way, command in commands.items()}
        rounds, order = [], list(processes)
        for number in range(1, count + 1):
            rounds.append({way: one_round(processes[way], number) for way in order})
            order.append(order.pop(0))
        for process in processes.values():
            process.communicate()
        log.seek(0)
        print(*(line for line in log if line.startswith("accel-runner")), sep="", end="")
    return rounds


def is_same(expected, actual):
    return expected == actual if isinstance(expected, str) else math.isclose(expected, actual, abs_tol=1e-3)


def measure(name, cache, scratch):
    result, plain = warm(name, cache, scratch), [sys.executable, PROGRAM, name]
    report = Path(scratch, "report.json")
    commands = {"eager": plain, "exec": under_exec(result, report, plain)}
    commands.update({engine: [*plain, engine, f"{scratch}/{name}.onnx"] for engine in direct_engines.ENGINES})
    rounds = take_turns(commands, ROUNDS, scratch)
    for turn in rounds:
        if not all(is_same(*pair) for pair in zip(turn["eager"]["results"], turn["exec"]["results"], strict=True)):
            sys.exit(f"{name} gives other results under exec")

    def speedup(way, seconds):
        return statistics.median(seconds(turn["eager"]) / seconds(turn[way]) for turn in rounds)

    for part in rounds[0]["eager"]["seconds"]:
        ratios = {way: speedup(way, lambda figures, part=part: figures["seconds"][part]) for way in list(commands)[1:]}
        print(f"{part}:", "; ".join(f"{way} {ratio:.2f}x" for way, ratio in ratios.items()))
    engines = {module: network["engine"] for module, network in result["networks"].items() if network["engine"]}
    calls, here = json.loads(report.read_text()), speedup("exec", lambda figures: figures["module_s"])
    print(f"  {engines}: {calls['package_calls']} calls served, {calls['eager_calls']} eager")
    print(f"  module calls: the summary says {result['speedup']:.2f}x, here {here:.2f}x")


def count_claims(machine, cache, scratch):
    results = [warm("products", cache / f"products-{machine}-{number}", scratch) for number in range(10)]
    claims = sum(result["speedup"] != 1 or bool(result["packages"]) for result in results)
    called_busy = sum(any("cores busy" in note for note in result["notes"]) for result in results)
    print(f"products, {machine} machine: {claims} of 10 runs claim a speed-up, {called_busy} call the machine busy")


def count_claims_idle_and_busy(cache, scratch):
    count_claims("idle", cache, scratch)
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        count_claims("busy", cache, scratch)
    finally:
        spinner.kill()


def cost_of_checks(cache):
    """In turns with the package's calls, which push the checks' data out of the processor's caches."""
    import torch
    from sentence_transformers import SentenceTransformer

    from runner.packages.manifest import read_all
    from runner.runtime.dispatch import dispatch
    from runner.runtime.package import Package

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()[0].auto_model
    folder, manifest = next(found for found in read_all(cache)[0] if found[1].class_name == "BertModel")
    package = Package(model, folder, manifest)
    call = {spec.name: torch.ones(1, 18, dtype=torch.int64) for spec in manifest.inputs.tensors} | {"return_dict": True}
    checks_s, calls_s = [], []
    with torch.inference_mode():
        dispatch([package], model, model.forward, (), call)
        for _ in range(300):
            start_s = time.perf_counter()
            accepted = package.accept(model, (), call)
            checks_s.append(time.perf_counter() - start_s)
            package.run(model, accepted)
            calls_s.append(time.perf_counter() - start_s)
    check_s, call_s = statistics.median(checks_s), statistics.median(calls_s)
    print(f"  the checks take {1e6 * check_s:.0f} µs, {100 * check_s / call_s:.1f}% of a single call")


if __name__ == "__main__":
    cache_dir = Path(sys.argv[1]).absolute()
    for program in sys.argv[2:] or PROGRAMS:
        with tempfile.TemporaryDirectory() as folder:
            if program == "products":
                count_claims_idle_and_busy(cache_dir, folder)
            else:
                measure(program, cache_dir, folder)
        if program == "sentences":
            cost_of_checks(cache_dir)
