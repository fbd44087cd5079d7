"""The warm stage: choose the mode, build the networks, warm them, and judge the outcome."""

import os
import shutil
from pathlib import Path

import torch

from runner import events
from runner.caches.folders import write_stamp
from runner.errors import Failed, Refused
from runner.stages.warm.aot import build_packages
from runner.stages.warm.compiling import missing_compiler
from runner.stages.warm.context import Context
from runner.stages.warm.coverage import report_coverage
from runner.stages.warm.eager import warm_eagerly
from runner.stages.warm.result import SHAPES_FILE, NetworkResult, WarmResult
from runner.stages.warm.settings import WarmJob
from runner.stages.warm.shape_table import ShapeTable
from runner.stages.warm.stores import store_for
from runner.workload.hardware import Device, open_device
from runner.workload.networks import build_network

# On these an eager pass leaves kernels on disk.
_EAGER_LASTS = ("rocm", "npu", "xpu")


def run(job: WarmJob, run_dir: Path) -> WarmResult:
    plans = job.plans()
    if job.warm.fresh and (earlier := job.chosen_cache_dir(run_dir)) and earlier.exists():
        # Left by the attempt that this one resumes.
        shutil.rmtree(earlier)
    notes = [f"{note}." for plan in plans for note in plan.left_out]
    device = _device(job)
    mode = _mode(job, device, notes)
    store = store_for(device, job.chosen_cache_dir(run_dir)) if mode == "eager" else None
    if store:
        # Before the first kernel: the vendors' libraries read their paths once.
        os.environ.update(store.variables)
    if mode != "coverage":
        events.record(device=device.facts())
    events.say(f"{mode} on {device.backend} ({device.name})")

    task = events.Task("building the networks", len(plans))
    work = []
    for plan in plans:
        settings = job.model.networks[plan.network]
        work.append((build_network(plan.network, settings, device.backend, device.handle, job.seed), plan))
        task.advance()
    counts = {
        plan.network: NetworkResult(network.class_name, len(plan), plan.possible_count()) for network, plan in work
    }
    result = WarmResult(mode, device.backend, counts, notes=notes)
    context = Context(job, run_dir, device, work, ShapeTable(run_dir / SHAPES_FILE, plans), result, failures=[])
    try:
        if mode == "eager":
            warm_eagerly(context, store)
        elif mode == "aot":
            build_packages(context)
        else:
            report_coverage(context)
    except Failed as error:
        context.failures.append(str(error))
    result.add_up()
    if result.cache_dir and result.shapes_warmed and not job.warm.check:
        write_stamp(Path(result.cache_dir), device.fingerprint())
    if result.shapes_failed:
        share = f"{result.shapes_failed:,} of {result.shapes_planned:,} shapes failed"
        context.failures.insert(0, f"{share}, first {context.table.first_failure}")
    if context.failures:
        raise Failed("; ".join(context.failures), result)
    return result


def _device(job: WarmJob) -> Device:
    if job.warm.mode != "coverage":
        return open_device(job.device, "device=cpu, or warm.mode=coverage to list its problems without it")
    # Find-dbs are MIOpen's, so ROCm is the device to describe when none is named.
    backend = "rocm" if job.device.backend == "auto" else job.device.backend
    return Device(backend, "described, not looked for", torch.device("cpu"))


def _mode(job: WarmJob, device: Device, notes: list[str]) -> str:
    if job.warm.mode in ("eager", "coverage"):
        return job.warm.mode
    if job.warm.mode == "auto" and device.backend in _EAGER_LASTS:
        return "eager"
    lacking = None if job.warm.check else missing_compiler(device)
    if lacking and job.warm.mode == "aot":
        raise Refused(f"warm.mode=aot cannot build: {lacking}")
    if lacking:
        notes.append(f"Ran eagerly instead of building a package, because {lacking}.")
        events.say(notes[-1])
    return "eager" if lacking else "aot"
