"""Runs each stage once on this machine's accelerator, in under eight minutes and with no network.

The most important checks come first. The figures go to one file after each check, so a run that is cut off keeps them.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import wheels

PROGRAM = Path(__file__).resolve().with_name("program.py")
LIMIT_S = 465
# What one model's builds may take. Inductor is left out if it does not fit.
BUILD_BUDGET_S = {"encoder": 45, "generation": 150}
TARGET_SPEEDUP, TARGET_MEMORY_ERROR_PCT = 3.0, 5.0
DESCRIBE = """
import json, platform, sys, torch, transformers
from runner.workload.settings import DeviceSettings
from runner.workload.hardware import open_device
device = open_device(DeviceSettings(backend=sys.argv[1]), "DEVICE=cpu")
print(json.dumps({**device.fingerprint(), "transformers": transformers.__version__, "type": device.handle.type}))
"""


class Failure(Exception):
    pass


class Machine:
    def __init__(self, device, folder):
        self.started, self.folder = time.monotonic(), folder
        search_path = [wheels.ROOT / "src", folder / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, search_path)), "HF_HUB_OFFLINE": "1"}
        self.facts = json.loads(self.python("-c", DESCRIBE, device).splitlines()[-1])
        self.is_gpu, self.plain = self.facts["type"] != "cpu", {}

    def python(self, *words):
        command = [sys.executable, *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=self.folder, env=self.environment, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                out, err = process.communicate(timeout=self.started + LIMIT_S - time.monotonic())
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode:
            log = self.folder / "outputs/latest/run.log"
            is_job = log.exists() and any("job=" in word for word in command)
            raise Failure(f"{err[-1500:]}\n{log.read_text()[-2500:] if is_job else ''}".strip())
        return out

    def job(self, name, *words):
        self.python("-m", "runner", f"job={name}", *words)
        return json.loads((self.folder / "outputs/latest/result.json").read_text())

    def program(self, work, *more, exec_options=()):
        prefix = ["-m", "runner", "exec", *exec_options, "--", sys.executable] if exec_options else []
        return json.loads(self.python(*prefix, PROGRAM, work, self.facts["type"], *more).splitlines()[-1])

    def under_exec(self, work, *options):
        """Its steady time, and the report. The values must be those of a plain run."""
        if work not in self.plain:
            self.plain[work] = self.program(work)
        served = self.program(work, exec_options=[*options, "--report", "report.json"])
        rows = zip(self.plain[work]["values"], served["values"], strict=True)
        error = max(math.dist(expected, actual) / math.hypot(*expected) for expected, actual in rows)
        # The GPU's models are in bfloat16, and its convolutions in TF32.
        require(error < (0.1 if self.is_gpu else 1e-4), f"the values under exec differ by {error:.2g} of their size")
        return served["seconds"], error, json.loads((self.folder / "report.json").read_text())


def require(condition, problem):
    if not condition:
        raise Failure(problem)


def require_packages(report):
    require(report["package_calls"] > 10 * report["eager_calls"], f"exec did not use a package: {report['modules']}")


def speed_up(machine, work, figures):
    # On the CPU the models are tiny, and only the path is tested.
    settings = [f"warm.budget_s={BUILD_BUDGET_S[work]}"] if machine.is_gpu else ["warm.min_speedup=0"]
    words = [f"warm.script={PROGRAM}", f"warm.cache_dir={work}", *settings, "--", work, machine.facts["type"]]
    warmed = machine.job("warm_program", *words)
    fields = ("engine", "engines", "why_eager")
    figures["modules"] = {name: {key: module[key] for key in fields} for name, module in warmed["networks"].items()}
    figures.update(promised_speedup=warmed["speedup"], notes=warmed["notes"])
    seconds, error, report = machine.under_exec(work, "--cache-dir", work)
    speedup = machine.plain[work]["seconds"] / seconds
    figures.update(eager_s=machine.plain[work]["seconds"], exec_s=seconds, speedup=speedup, relative_error=error)
    figures.update(calls=report["modules"], meets_target=speedup >= TARGET_SPEEDUP if machine.is_gpu else None)
    require_packages(report)


def encoder(machine, figures):
    speed_up(machine, "encoder", figures)


def generation(machine, figures):
    speed_up(machine, "generation", figures)


def bundle(machine, figures):
    machine.job("bundle_cache", "embed.inputs=encoder", "embed.output=bundle.tar.gz")
    machine.job(
        "restore_cache", f"device={machine.facts['backend']}", "embed.inputs=bundle.tar.gz", "embed.output=moved"
    )
    shutil.rmtree(machine.folder / "encoder")
    report = machine.under_exec("encoder", "--cache-dir", "moved")[-1]
    figures.update(
        package_calls=report["package_calls"], misses=sum(one["misses"] for one in report["caches"].values())
    )
    require_packages(report)
    require(not figures["misses"], f"it compiled again: {[one['missed'] for one in report['caches'].values()]}")


def training(machine, figures):
    """A profile of the step that the planner has chosen."""
    model = ["model=tiny_llama"]
    if machine.is_gpu:
        sizes = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 8, "vocab_size": 32_000}
        model += [f"model.config.{name}={size}" for name, size in {**sizes, "num_attention_heads": 16}.items()]
    batch = ["auto_settings.devices=1", "auto_settings.global_batch=4", "auto_settings.seq_len=512"]
    best = machine.job("auto_settings", *model, "memory=torch", "device=cpu", "memory.cap_gib=12", *batch)["best"]
    step = [f"profile.{name}={best[name]}" for name in ("seq_len", "mbs", "microbatches")]
    step.append(f"profile.recompute_layers={best['recompute_layers'][0]}")
    profiled = machine.job("profile_model", *model, "profiler=quick", f"device={machine.facts['backend']}", *step)
    rank, predicted, measured = profiled["ranks"][0], best["allocated_gib"], profiled["peak_memory_gib"]
    figures.update({name: profiled[name] for name in ("step_us", "mfu_pct", "kernels_missing")})
    require(
        rank["steps"] and rank["compute_us"] and profiled["on_device"] == machine.is_gpu, "the trace has no kernels"
    )
    require(measured, "the profile has no peak memory")
    error_pct = 100 * (predicted / measured - 1)
    figures.update(predicted_gib=predicted, measured_gib=measured, memory_error_pct=error_pct)
    figures["meets_target"] = abs(error_pct) <= TARGET_MEMORY_ERROR_PCT if machine.is_gpu else None


def convolution(machine, figures):
    """`exec` pads the program's size to the one that is listed as warm, so the call is no miss."""
    (machine.folder / "warmed.txt").write_text("3-16-16-3x3-4-16-16-2-1x1-1x1-1x1-0-NCHW-FP32-F\n")
    _, figures["relative_error"], report = machine.under_exec("convolution", "--find-db", "warmed.txt")
    missed = [miss for miss in report["caches"]["miopen"]["missed"] if miss["name"].startswith("3-13-15")]
    require(not missed, f"it was not adapted: {missed}")


def beside_torch_compile(machine, work, figures):
    plain = machine.plain.get(work) or machine.program(work)
    figures["speedup"] = plain["seconds"] / machine.program(work, "compile")["seconds"]


def compiled_encoder(machine, figures):
    beside_torch_compile(machine, "encoder", figures)


def compiled_generation(machine, figures):
    beside_torch_compile(machine, "generation", figures)


CHECKS = {check.__name__: check for check in (encoder, generation, bundle, training, convolution)}
# `torch.compile(mode="reduce-overhead")`. It gets the time that is left, and its failure is not ours.
PEERS = {check.__name__: check for check in (compiled_encoder, compiled_generation)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"by default all: {', '.join({**CHECKS, **PEERS})}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--output", type=Path, default=Path("device-test.json"))
    parser.add_argument("--folder", type=Path, default=wheels.ROOT / ".venv-device", help="for caches and runs")
    parser.add_argument("--wheels", type=Path, default=wheels.WHEELS)
    options = parser.parse_args()
    if unknown := set(options.checks) - {*CHECKS, *PEERS}:
        parser.error(f"there is no check {unknown.pop()}")
    folder = options.folder.resolve() / "run"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    wheels.unpack_missing(folder / "packages", options.wheels)
    try:
        machine = Machine(options.device, folder)
    except Failure as failure:
        sys.exit(f"{sys.executable} cannot open the device: {str(failure).splitlines()[-1]}")
    if options.device == "auto" and not machine.is_gpu:
        sys.exit("torch finds no accelerator here. `make test-device DEVICE=cpu` runs the checks on the CPU.")
    results = {name: {"outcome": "not run"} for name in options.checks or {**CHECKS, **PEERS}}
    for name, figures in results.items():
        started = time.monotonic()
        try:
            {**CHECKS, **PEERS}[name](machine, figures)
            figures["outcome"] = "passed"
        except Failure as failure:
            figures.update(outcome="failed", problem=str(failure))
        except subprocess.TimeoutExpired:
            figures["outcome"] = "out of time"
        figures["took_s"] = round(time.monotonic() - started)
        unfinished = options.output.with_suffix(".tmp")
        unfinished.write_text(json.dumps({"machine": machine.facts, "checks": results}, indent=2) + "\n")
        unfinished.replace(options.output)
        print(f"{name}: {figures['outcome']} ({figures['took_s']} s) {figures.get('problem', '')}", flush=True)
    print(f"The figures are in {options.output}.")
    sys.exit(any(figures["outcome"] != "passed" for name, figures in results.items() if name in CHECKS))


if __name__ == "__main__":
    main()
