"""Checking a package against eager, with other weights than it was built with."""

import logging
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from runner.errors import Failed, one_line
from runner.process import events
from runner.serving import outputs, parity, weights
from runner.serving.loading import Kernels
from runner.serving.packages import Manifest
from runner.stages.warm.checks.timing import timed
from runner.stages.warm.context import Context
from runner.stages.warm.shapes.plan import Plan, Shape
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
_SAMPLE = 4
# On the CPU a call this long takes no less the second time, so it is not timed again.
_LONG_CALL_S = 0.25


@dataclass
class Checked:
    # Times and the difference, for each shape on which the package matched eager.
    matched: dict[Shape, dict[str, float]] = field(default_factory=dict)
    errors: dict[Shape, str] = field(default_factory=dict)

    def speedup(self) -> float | None:
        ratios = [times["eager_call_s"] / times["repeat_call_s"] for times in self.matched.values()]
        return statistics.geometric_mean(ratios) if ratios else None


def check_package(context: Context, network: Network, plan: Plan, folder: Path, manifest: Manifest) -> Checked:
    """Compare on the corners, a seeded sample, and both ends of each class of shapes that breaks a guard.

    Updates the manifest's proven classes and its probe. Raises `Failed` if the package is wrong where its guards hold.
    """
    domain = manifest.domain
    alike: dict[tuple[int, ...], list[Shape]] = defaultdict(list)
    for shape in sorted(plan, key=math.prod):
        if (broken := domain.broken(plan.named(shape))) is not None:
            alike[tuple(broken)].append(shape)
    ends = [shape for members in alike.values() for shape in (members[0], members[-1])]
    chosen = {*ends, *plan.corners(), *plan.sample(_SAMPLE, context.job.seed)}
    shapes = sorted((shape for shape in chosen if domain.broken(plan.named(shape)) is not None), key=math.prod)

    _give_other_weights(network, plan, context.job.seed)
    kernels = Kernels(network.module, folder, manifest)
    checked, disproved = Checked(), set()
    task = events.Task(f"{network.name}: checking against eager", len(shapes))
    for shape in shapes:
        guards_broken = tuple(domain.broken(plan.named(shape)) or ())
        problem = _compare(context, network, plan, shape, kernels, checked)
        if problem and not guards_broken:
            raise Failed(f"the package is wrong at {plan.named(shape)}: {problem}")
        if problem:
            disproved.add(guards_broken)
        task.advance()
    seen = {tuple(domain.broken(plan.named(shape)) or ()) for shape in checked.matched}
    domain.proven = [list(guards) for guards in sorted({*map(tuple, domain.proven), *seen} - disproved)]
    served = [shape for shape in checked.matched if domain.serves(plan.named(shape))]
    if not served:
        cause = next(iter(checked.errors.values()), "its guards hold for none of them")
        raise Failed(f"the package could be checked on no shape of the plan: {cause}")
    manifest.probe = plan.named(served[0])
    return checked


@torch.no_grad()
def _give_other_weights(network: Network, plan: Plan, seed: int) -> None:
    weights.scramble(network.module, seed + 1)
    with weights.calibrating_norms(network.module):
        network.inputs.call(network.module, network.inputs.random(plan.named(plan.typical()), network.device, seed))


@torch.no_grad()
def _compare(context: Context, network: Network, plan: Plan, shape: Shape, kernels: Kernels, checked: Checked) -> str:
    """Records the outcome in `checked`, and returns what is wrong with the package, if anything."""
    device = context.device

    def inputs() -> list[torch.Tensor]:
        # Anew for each call, since a module may write into its input.
        return network.inputs.random(plan.named(shape), device.handle, context.job.seed)

    try:
        tensors = inputs()
        expected, eager_s = timed(device, lambda: outputs.flatten(network.inputs.call(network.module, tensors)))
    except Exception as error:  # noqa: BLE001 - recorded as the failure of this shape
        _log.warning("%s failed at %s", network.name, plan.named(shape), exc_info=True)
        checked.errors[shape] = one_line(error)
        return ""
    try:
        tensors = inputs()
        actual, first_s = timed(device, lambda: kernels(tensors))
        found = parity.compare(expected, actual, weights.float_types(network.module))
    except RuntimeError as error:
        found = parity.Parity(math.inf, one_line(error))
    if found.problem:
        checked.errors[shape] = found.problem
        return found.problem
    del expected, actual
    repeat_s = first_s
    if first_s < _LONG_CALL_S or device.backend.is_accelerator:
        eager_s = timed(device, lambda: network.inputs.call(network.module, tensors))[1]
        repeat_s = timed(device, lambda: kernels(tensors))[1]
    times = {"first_call_s": first_s, "repeat_call_s": repeat_s, "eager_call_s": eager_s}
    checked.matched[shape] = {**times, "difference": found.difference}
    return ""
