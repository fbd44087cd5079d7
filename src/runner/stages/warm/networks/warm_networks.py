"""Warming: choose the mode, build the networks, warm them, and judge the outcome."""

import dataclasses
from pathlib import Path

import torch

from runner.backends.cache_folder import write_stamp
from runner.backends.registry import BACKENDS
from runner.building.recording.findings import NetworkResult
from runner.building.store import choose_engines
from runner.building.target import Budget
from runner.errors import Failed, Refused
from runner.packages.engines.registry import DEFAULT_ENGINE
from runner.process import events
from runner.stages.warm.miopen.coverage import report_coverage, report_misses_in_cache
from runner.stages.warm.miopen.fill import time_alternatives, warm_miopen
from runner.stages.warm.networks.aot import build_packages
from runner.stages.warm.networks.compile_cache import fill_compile_cache
from runner.stages.warm.networks.context import Context, network_for
from runner.stages.warm.networks.eager import activate_driver_stores, activate_store, open_store, warm_eagerly
from runner.stages.warm.networks.shapes import Plan, take_shard
from runner.stages.warm.result import SHAPES_FILE, ShapeTable, WarmResult
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import Device, open_device


def warm(job: WarmJob, run_dir: Path) -> WarmResult:
    if job.needs_its_config:
        # Only Hugging Face models pay for importing transformers.
        from runner.workload.hub_networks import described

        model, grid = described(job.model, job.shape_grid)
        job = dataclasses.replace(job, model=model, shape_grid=grid)
        for plan in job.plans():
            events.say(plan.describe())
    whole = job.plans()
    chosen = job.chosen_cache_dir(run_dir)
    notes = [f"{note}." for plan in whole for note in plan.left_out]
    stores = activate_driver_stores(job.device.backend, chosen) if job.warm.mode in ("auto", "eager") else {}
    device = _device(job)
    mode = _mode(job, device, whole, notes)
    plans = whole
    if job.warm.shards > 1:
        plans = take_shard(whole, job.warm.shard, job.warm.shards, whole_networks=mode in ("aot", "compile"))
        if not plans:
            return WarmResult(mode, device.backend.name, {}, notes=["Nothing is left for this shard."])
    store = None
    if mode == "eager" and device.backend.cache:
        store = stores.get(device.backend.name) or activate_store(device.backend.cache, chosen)
    if mode != "coverage":
        events.record(device=device.facts())
    events.say(f"{mode} on {device.backend.name} ({device.name})")

    result = WarmResult(mode, device.backend.name, {}, notes=notes)
    task = events.Task("building the networks", len(plans))
    work = []
    for plan in plans:
        network = network_for(job, plan.network, device)
        work.append((network, plan))
        counts = NetworkResult(network.class_name, len(plan), len(plan.possible_shapes()), buckets=plan.buckets)
        result.networks[plan.network] = counts
        task.advance()
    table = ShapeTable(run_dir / SHAPES_FILE, plans)
    context = Context(job, run_dir, device, work, table, result, Budget(job.warm.budget_s), failures=[])
    try:
        if mode == "eager":
            with open_store(context, store):
                if store and device.backend.keeps_find_db:
                    warm_miopen(context, store)
                else:
                    warm_eagerly(context, store)
        else:
            {"aot": build_packages, "compile": fill_compile_cache, "coverage": report_coverage}[mode](context)
        # An eager pass into a find-db has timed them already, since it stores the best.
        if device.backend.has_convolution_library and store is None and mode != "coverage" and not job.warm.check:
            time_alternatives(context, None)
        # The modes that read a find-db have reported the misses against it.
        if mode != "coverage" and not (device.backend.keeps_find_db and mode == "eager"):
            report_misses_in_cache(context)
    except Failed as error:
        context.failures.append(str(error))
    for plan in plans:
        table.fill_counters(plan, result.networks[plan.network], only_listed=mode == "coverage")
    result.add_up()
    result.budget_used_up = context.budget.used_up
    if job.shape_grid.file and (recorded := sum(sum(plan.calls.values()) + plan.unplaced_calls for plan in whole)):
        covered = sum(plan.calls[shape] for plan in plans for shape in table.served[plan.network])
        result.calls_recorded = recorded
        result.calls_covered_pct = 100 * covered / recorded
    if result.cache_dir and result.shapes_warmed and not job.warm.check:
        write_stamp(Path(result.cache_dir), device.fingerprint())
    if result.shapes_failed:
        share = f"{result.shapes_failed:,} of {result.shapes_planned:,} shapes failed"
        context.failures.insert(0, f"{share}, first {table.first_failure}")
    if context.failures:
        raise Failed("; ".join(context.failures), result)
    return result


def _device(job: WarmJob) -> Device:
    if job.warm.mode != "coverage":
        return open_device(job.device, "device=cpu, or warm.mode=coverage to list its problems without it")
    # If no device is named, describe the one that has find-dbs.
    backend = BACKENDS.get(job.device.backend) or next(other for other in BACKENDS.values() if other.keeps_find_db)
    return Device(backend, "described, not looked for", torch.device("cpu"))


def _mode(job: WarmJob, device: Device, plans: list[Plan], notes: list[str]) -> str:
    if job.warm.mode in ("eager", "compile", "coverage"):
        return job.warm.mode
    if job.warm.mode == "auto" and (device.backend.cache or plans[0].is_replay):
        return "eager"
    engines, causes = choose_engines(job.warm.engines or [DEFAULT_ENGINE], device.handle)
    if engines or job.warm.check:
        return "aot"
    lacking = "; ".join(dict.fromkeys(causes.values()))
    if job.warm.mode == "aot":
        raise Refused(f"warm.mode=aot cannot build: {lacking}")
    notes.append(f"Ran eagerly instead of building a package, because {lacking}.")
    events.say(notes[-1])
    return "eager"
