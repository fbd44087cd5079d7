"""Runs each stage once on this machine's accelerator, with no network.

The cheap checks come first, and each has its own time limit. The figures and the logs are written after each check,
so a run that is cut off keeps them, and `--resume` goes on from there.
"""

import argparse
import json
import math
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import targets
import wheels
from machine import GRACE_S, PROGRAM, Failure, Machine, require

TUNING_BUDGET_S = 240


@dataclass(frozen=True)
class Check:
    # Gets the machine, and a dictionary for its figures.
    run: Callable
    limit_s: int
    # A peer is only for comparison, so its failure is not ours.
    is_ours: bool = True


class Skipped(Exception):
    pass


def need_libraries(work):
    if work == "resnet" and not find_spec("torchvision"):
        raise Skipped("torchvision is not installed")


def require_package(figures):
    """For the whole model. Packages of its layers alone would gain nothing."""
    model = figures["model"]
    calls = figures["calls"].get(model, {})
    causes = calls.get("reasons") or figures.get("modules", {}).get(model)
    require(calls and calls["package_calls"] > 10 * calls["eager_calls"], f"exec ran {model} eagerly: {causes}")


def warm(machine, work, engines, cache):
    # On the CPU the models are tiny, and only the path is tested.
    forced = [] if machine.is_gpu else ["warm.min_speedup=0"]
    settings = [f"warm.script={PROGRAM}", f"warm.cache_dir={cache}", f"warm.engines=[{engines}]", *forced]
    shutil.rmtree(machine.folder / cache, ignore_errors=True)
    try:
        return machine.job("warm_program", *settings, "--", work, machine.facts["type"])
    finally:
        machine.keep_manifests(cache)


def speed_up(work, engines, cache, machine, figures):
    need_libraries(work)
    eager = figures["eager"] = machine.eager(work)["times"]
    started = time.monotonic()
    warmed = warm(machine, work, engines, cache)
    fields = ("engine", "engines", "why_eager")
    figures["modules"] = {name: {key: module[key] for key in fields} for name, module in warmed["networks"].items()}
    figures.update(warm_s=time.monotonic() - started, promised_speedup=warmed["speedup"], notes=warmed["notes"])
    machine.under_exec(work, figures, "--cache-dir", cache)
    add_speedups(figures, eager)
    require_package(figures)


def add_speedups(figures, eager):
    figures["speedup"] = eager["round_s"] / figures["round_s"]
    figures["first_round_speedup"] = eager["first_round_s"] / figures["first_round_s"]


def with_graphs(work, machine, figures):
    speed_up(work, "cuda_graph", work, machine, figures)


def with_inductor(work, machine, figures):
    # The CPU's stand-in cannot capture compiled code.
    speed_up(work, "cuda_graph,inductor" if machine.is_gpu else "inductor", f"inductor_{work}", machine, figures)
    outcomes = [module["engines"].get("inductor") for module in figures["modules"].values()]
    require(any(isinstance(outcome, float) for outcome in outcomes), f"Inductor was not timed: {outcomes}")


def bundle(machine, figures):
    if not (machine.folder / "encoder").exists():
        warm(machine, "encoder", "cuda_graph", "encoder")
    machine.job("bundle_cache", "embed.inputs=encoder", "embed.output=bundle.tar.gz")
    device = f"device={machine.facts['backend']}"
    machine.job("restore_cache", device, "embed.inputs=bundle.tar.gz", "embed.output=moved")
    shutil.rmtree(machine.folder / "encoder")
    report = machine.under_exec("encoder", figures, "--cache-dir", "moved")
    figures["missed"] = {name: cache["missed"] for name, cache in report["caches"].items() if cache["misses"]}
    require_package(figures)
    # cuDNN may choose other kernels in each process, and the driver's cache gets those.
    require(figures["missed"].keys() <= {"cuda_jit"}, f"it compiled again: {figures['missed']}")


def training(machine, figures):
    """A profile of the step that the planner has chosen."""
    model = ["model=tiny_llama"]
    if machine.is_gpu:
        sizes = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 8, "vocab_size": 32_000}
        model += [f"model.config.{name}={size}" for name, size in {**sizes, "num_attention_heads": 16}.items()]
    # A GPU's time is predicted only for 16 bits.
    precision, device, batch = ("bf16", "auto", 8) if machine.is_gpu else ("no", "cpu", 4)
    memory = ["memory=torch", "memory.cap_gib=20", f"memory.mixed_precision='{precision}'"]
    work = ["auto_settings.devices=1", f"auto_settings.global_batch={batch}", "auto_settings.seq_len=512"]
    planned = machine.job("auto_settings", *model, f"device={device}", *memory, *work)
    best = planned["best"]
    step = [f"profile.{name}={best[name]}" for name in ("seq_len", "mbs", "microbatches")]
    step += [f"profile.recompute_layers={best['recompute_layers'][0]}", f"profile.mixed_precision='{precision}'"]
    profiled = machine.job("profile_model", *model, "profiler=quick", f"device={machine.facts['backend']}", *step)
    rank, predicted, measured = profiled["ranks"][0], best["allocated_gib"], profiled["peak_memory_gib"]
    figures.update({name: profiled[name] for name in ("step_us", "mfu_pct", "kernels_missing")}, notes=planned["notes"])
    has_kernels = rank["steps"] and rank["compute_us"] and profiled["on_device"] == machine.is_gpu
    require(has_kernels, "the trace has no kernels")
    require(measured, "the profile has no peak memory")
    figures.update(predicted_gib=predicted, measured_gib=measured, memory_error_pct=100 * (predicted / measured - 1))
    # The planner predicts no time for a device whose specifications it lacks.
    if best["step_s"] and profiled["step_us"]:
        predicted_us = 1e6 * best["step_s"]
        figures.update(predicted_step_us=predicted_us, step_error_pct=100 * (predicted_us / profiled["step_us"] - 1))


def tuning(machine, figures):
    """No change that keeps the precision may be taken for one that trains otherwise."""
    settings = [f"profile.script={PROGRAM.with_name('train.py')}", f"device={machine.facts['backend']}"]
    settings.append(f"profile.budget_s={TUNING_BUDGET_S if machine.is_gpu else 60}")
    figures.update(machine.job("tune_training", *settings, "--", machine.facts["type"])["tuning"])
    trials = [trial for trial in figures["trials"] if trial["change"] not in ("bf16", "tf32")]
    wrong = {trial["change"]: trial["reason"] for trial in trials if trial["outcome"] in ("rejected", "failed")}
    require(not wrong, f"good changes were not taken: {wrong}")
    require(any(trial["outcome"] != "not tried" for trial in trials) or not machine.is_gpu, "no change was tried")


def convolution(machine, figures):
    """`exec` pads the program's size to the one that is listed as warm, so the call is no miss."""
    (machine.folder / "warmed.txt").write_text("3-16-16-3x3-4-16-16-2-1x1-1x1-1x1-0-NCHW-FP32-F\n")
    report = machine.under_exec("convolution", figures, "--find-db", "warmed.txt")
    missed = [miss for miss in report["caches"]["miopen"]["missed"] if miss["name"].startswith("3-13-15")]
    require(not missed, f"it was not adapted: {missed}")


def with_torch_compile(work, machine, figures):
    """`mode="reduce-overhead"`, with a static cache. Its compile cache is empty at first."""
    need_libraries(work)
    cache = machine.folder / f"compiled_{work}"
    shutil.rmtree(cache, ignore_errors=True)
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    figures.update(machine.program(work, "compile", **variables)["times"])
    add_speedups(figures, machine.eager(work)["times"])
    if work == "generation":
        figures["second_process"] = machine.program(work, "compile", **variables)["times"]


def without_cudnn_attention(machine, figures):
    """Eager again. cuDNN plans for each new length, which shows in the first round."""
    figures.update(machine.program("generation", TORCH_CUDNN_SDPA_DEPRIORITIZED="1")["times"])
    add_speedups(figures, machine.eager("generation")["times"])


CHECKS = {
    "generation": Check(partial(with_graphs, "generation"), 240),
    "encoder": Check(partial(with_graphs, "encoder"), 120),
    "resnet": Check(partial(with_graphs, "resnet"), 120),
    "long_context": Check(partial(with_graphs, "long_context"), 300),
    "training": Check(training, 150),
    "sliding_window": Check(partial(with_graphs, "sliding_window"), 180),
    "experts": Check(partial(with_graphs, "experts"), 180),
    "bundle": Check(bundle, 120),
    "convolution": Check(convolution, 60),
    "without_cudnn_attention": Check(without_cudnn_attention, 60, is_ours=False),
    "inductor_generation": Check(partial(with_inductor, "generation"), 480),
    "compiled_generation": Check(partial(with_torch_compile, "generation"), 300, is_ours=False),
    "inductor_encoder": Check(partial(with_inductor, "encoder"), 240),
    "compiled_encoder": Check(partial(with_torch_compile, "encoder"), 180, is_ours=False),
    "inductor_resnet": Check(partial(with_inductor, "resnet"), 240),
    "compiled_resnet": Check(partial(with_torch_compile, "resnet"), 180, is_ours=False),
    "tuning": Check(tuning, TUNING_BUDGET_S + 90),
    "inductor_long_context": Check(partial(with_inductor, "long_context"), 480),
    "compiled_long_context": Check(partial(with_torch_compile, "long_context"), 240, is_ours=False),
}
# The outcomes after which `--resume` runs a check.
NOT_RUN, CUT_OFF = "not run", "cut off"
# A CPU only tests the paths, and each further compilation would take a minute.
FOR_CPU = [name for name in CHECKS if not name.startswith(("inductor_", "compiled_"))]
FOR_CPU += ["inductor_generation", "compiled_encoder"]


def run_check(machine, name, figures, left_s):
    """One that the whole run's limit ends is cut off, and has not failed."""
    check = CHECKS[name]
    started = time.monotonic()
    figures.clear()
    figures["outcome"] = CUT_OFF
    # Nothing is timed on a CPU, so it may be busy with other work.
    limit_s = check.limit_s if machine.is_gpu else 3 * check.limit_s
    machine.start(name, min(limit_s, left_s))
    try:
        check.run(machine, figures)
        figures["outcome"] = "passed"
    except Skipped as cause:
        figures.update(outcome="skipped", problem=str(cause))
    except Failure as failure:
        figures.update(outcome="failed", problem=str(failure))
    except subprocess.TimeoutExpired:
        figures["outcome"] = "out of time" if limit_s <= left_s else CUT_OFF
    except Exception:  # noqa: BLE001 - the other checks must still run
        figures.update(outcome="failed", problem=traceback.format_exc())
    figures["took_s"] = round(time.monotonic() - started)
    print(f"{name}: {figures['outcome']} ({figures['took_s']} s) {figures.get('problem', '')}", flush=True)


def save(machine, results, output):
    content = {"machine": machine.facts, "targets": targets.table(results, machine.is_gpu), "checks": results}
    # The folder's copy is for `--resume`.
    for path in (machine.folder / "figures.json", output):
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(content, indent=2) + "\n")
        unfinished.replace(path)
    machine.pack_logs(output.with_suffix(".tar.gz"))


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"by default all: {', '.join(CHECKS)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for the whole run")
    parser.add_argument("--resume", action="store_true", help="keep the figures, and run what is left or named")
    parser.add_argument("--output", type=Path, default=Path("device-test.json"), help="the logs go beside it")
    parser.add_argument("--folder", type=Path, default=wheels.ROOT / ".venv-device", help="for caches and runs")
    parser.add_argument("--wheels", type=Path, default=wheels.WHEELS)
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {unknown.pop()}")
    return options


def open_machine(options):
    folder = options.folder.resolve() / "run"
    if not options.resume:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    wheels.unpack_missing(folder / "packages", options.wheels)
    try:
        machine = Machine(options.device, folder)
    except Failure as failure:
        sys.exit(f"{sys.executable} cannot open the device: {str(failure).splitlines()[-1]}")
    if options.device == "auto" and not machine.is_gpu:
        sys.exit("torch finds no accelerator here. `make test-device DEVICE=cpu` runs the checks on the CPU.")
    return machine


def earlier_results(machine):
    path = machine.folder / "figures.json"
    if not path.exists():
        return {}
    earlier = json.loads(path.read_text())
    if earlier["machine"] != machine.facts:
        sys.exit("The earlier figures are of another device or other libraries. Leave out --resume.")
    return earlier["checks"]


def main():
    options = read_options()
    deadline = time.monotonic() + options.limit - GRACE_S
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    machine = open_machine(options)
    results = earlier_results(machine)
    if options.checks or not results:
        names = options.checks or (CHECKS if machine.is_gpu else FOR_CPU)
        results.update({name: {"outcome": NOT_RUN} for name in names})
    for name, figures in results.items():
        try:
            if figures["outcome"] in (NOT_RUN, CUT_OFF) and time.monotonic() < deadline:
                run_check(machine, name, figures, deadline - time.monotonic())
        finally:
            save(machine, results, options.output)
    if machine.is_gpu:
        print("", *map(targets.as_text, targets.table(results, is_gpu=True)), "", sep="\n")
    print(f"The figures are in {options.output}, and the logs in {options.output.with_suffix('.tar.gz')}.")
    if left := [name for name, figures in results.items() if figures["outcome"] in (NOT_RUN, CUT_OFF)]:
        print(f"The limit has left out {', '.join(left)}. Run it again with --resume.")
    sys.exit(any(CHECKS[name].is_ours and results[name]["outcome"] not in ("passed", "skipped") for name in results))


if __name__ == "__main__":
    main()
