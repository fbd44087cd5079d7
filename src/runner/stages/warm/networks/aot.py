"""`warm.mode=aot`: one validated package for each network of a job, built unless the cache has it."""

import logging
from collections import defaultdict

import torch

from runner.building.recording.builder import describe_package
from runner.building.select import OverBudget
from runner.building.store import PackageStore, Provided, choose_engines, for_inference
from runner.building.target import Target, TimedCall
from runner.building.trial_calls import Behaviour
from runner.display.numbers import duration
from runner.errors import CacheMismatch, CannotPackage, Failed, one_line
from runner.packages import weights
from runner.packages.engines.engine import Engine
from runner.packages.engines.registry import DEFAULT_ENGINE
from runner.process import events
from runner.runtime.api import runs_more_than_forward
from runner.stages.warm.miopen.listing import start_listing
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.fresh_process import call_in_fresh_process, record_first_calls
from runner.stages.warm.networks.shapes import Plan, Shape
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
_TIMED_SHAPES = 3
_VALIDATED_SAMPLE = 4
_WHAT_TO_TRY = "A package cannot do that. Try warm.mode=compile, or job=warm_program, which packages the module's parts"
_ROPE_HINT = " (a rotary embedding with dynamic scaling grows its table for long inputs)"


def build_packages(context: Context) -> None:
    result = context.result
    settings = context.job.warm
    folder = context.job.open_packages_folder(context.run_dir, result)
    engines, unavailable = choose_engines(settings.engines or [DEFAULT_ENGINE], context.device.handle)
    targets = [_target(context, network, plan, engines) for network, plan in context.work]
    if not settings.check:
        result.notes += [f"{name} was not tried: {cause}." for name, cause in unavailable.items()]
        total_s = sum(target.expected_build_s(engines[0]) for target in targets)
        events.say(f"building takes about {duration(total_s)} or more, unless the cache has the packages")
    wait_for_listing = start_listing(context)
    cache = PackageStore(folder, context.budget, settings.check, result.notes, wait_for_listing)
    probes = {}
    result.packages = []
    for target, (_, plan) in zip(targets, context.work, strict=True):
        try:
            with for_inference():
                # This call is no trial, and is not undone: it may fill in tables that all later calls only read.
                target.call(target.example(target.typical_shape))
                provided = cache.provide(target, Behaviour(target))
        except OverBudget as cause:
            result.notes.append(f"{target.name} was not built: {cause}.")
        except Exception as error:  # noqa: BLE001 - recorded as the failure of this network, and the next goes on
            _log.exception("no package for %s", target.name)
            context.table.add(plan, list(plan), "failed", _cause(error))
        else:
            events.produced(*provided.folder.glob("*"))
            result.packages.append(provided.folder.name)
            if probe := _record(context, plan, provided):
                probes[target.name] = probe
    wait_for_listing()
    if probes:
        record_first_calls(result, call_in_fresh_process(context, probes, "package"))


def _target(context: Context, network: Network, plan: Plan, engines: list[Engine]) -> Target:
    job = context.job
    device = context.device.handle
    module = network.module

    def example(shape: Shape) -> list[torch.Tensor]:
        return network.inputs.random(plan.named(shape), device, job.seed)

    def give_other_weights() -> None:
        """A package that had kept any of the weights that it was built with would now be wrong."""
        weights.scramble(module, job.seed + 1)
        with weights.calibrating_norms(module):
            network.inputs.call(module, example(plan.typical()))

    timed_shapes = plan.sample(_TIMED_SHAPES, job.seed)
    return Target(
        name=network.name,
        module=module,
        inputs=network.inputs,
        device=device,
        ranges=plan.ranges,
        typical_shape=plan.typical(),
        shapes=list(plan),
        shapes_to_validate=[*plan.corners(), *plan.sample(_VALIDATED_SAMPLE, job.seed)],
        timed_calls=[TimedCall(example(shape), 1 / len(timed_shapes)) for shape in timed_shapes],
        arguments=network.inputs.arguments,
        engines=engines,
        engine_names=job.warm.engines or [DEFAULT_ENGINE],
        min_speedup=job.warm.needed_speedup(),
        seed=job.seed,
        manifest_fields={"entry": "__call__" if runs_more_than_forward(module) else "forward"},
        before_validating=give_other_weights,
    )


def _cause(error: Exception) -> str:
    if isinstance(error, CannotPackage):
        hint = _ROPE_HINT if "max_seq_len_cached" in str(error) or "rope_utils" in str(error) else ""
        return f"{error}{hint}. {_WHAT_TO_TRY}"
    return str(error) if isinstance(error, Failed | CacheMismatch) else f"the build failed: {one_line(error)}"


def _record(context: Context, plan: Plan, provided: Provided) -> list[Shape]:
    """Returns a shape that the package serves, unless eager stays."""
    counts = context.result.networks[plan.network]
    table = context.table
    manifest = provided.manifest
    matched = provided.validation.matched
    describe_package(counts, provided)
    counts.why_eager = provided.why_eager()
    served = []
    unserved = defaultdict(list)
    for shape in plan:
        if provided.serves(shape):
            served.append(shape)
        else:
            error = provided.validation.errors.get(shape, "the exported graph does not hold for this shape")
            unserved[error].append(shape)
    for error, shapes in unserved.items():
        table.add(plan, shapes, *(("failed", error) if manifest.engine else ("eager",)))
    compared = [shape for shape in served if shape in matched]
    for shape in compared:
        table.add(plan, [shape], "ok", "", **matched[shape])
    table.add(plan, [shape for shape in served if shape not in matched], "in_range")
    if provided.was_cached:
        table.cached[plan.network].update(served)
    table.covers[plan.network] = provided.serves
    if not compared:
        return []
    probe = compared[len(compared) // 2]
    counts.cold_call_s = manifest.build_s + matched[probe]["first_call_s"]
    return [probe]
