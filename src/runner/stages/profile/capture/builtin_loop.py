"""`job=profile_model`: training the `model` group's model on synthetic batches. Runs in each rank."""

import dataclasses
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils import _pytree as pytree

from runner.errors import Refused
from runner.formats import typed
from runner.process import events
from runner.stages.profile.job import ProfileJob
from runner.workload import hub_networks, training
from runner.workload.model.reading import read_config
from runner.workload.networks import Network, build_network
from runner.workload.settings import NetworkSettings, sizes


def train(recorder: Any) -> None:
    """`recorder` is this rank's, which ends the loop when the window is over."""
    job = typed.build(ProfileJob, recorder.job)
    # This loop has no end of its own.
    recorder.job["profile"]["keep_going"] = False
    accelerator = Accelerator(gradient_accumulation_steps=job.profile.microbatches)
    on_cpu = accelerator.device.type == "cpu"
    try:
        # The CPU keeps no peak, so its allocator is watched from the start until the optimizer has its state.
        with torch.profiler.profile(profile_memory=True) if on_cpu else nullcontext() as watcher:
            step = _prepare(job, accelerator)
            for _ in range(2 if on_cpu else 0):
                step()
    except Refused as refusal:
        recorder.status["refused"] = str(refusal)
        raise
    recorder.status.update(peak_bytes=_peak_bytes(watcher) if on_cpu else 0, provenance=events.recorded)
    del watcher
    while True:
        step()
        recorder.tick()


def _peak_bytes(watcher: Any) -> int:
    changes = [event for event in watcher.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda item: item.start_ns()))))


def _prepare(job: ProfileJob, accelerator: Accelerator) -> Callable[[], None]:
    settings, device = job.profile, accelerator.device
    torch.manual_seed(job.seed)
    if not job.model.networks and not training.is_causal(read_config(job.model)):
        described, grid = hub_networks.described(job.model, job.shape_grid)
        grid = dataclasses.replace(grid, axes={**grid.axes, "sequence": settings.seq_len})
        job = dataclasses.replace(job, model=described, shape_grid=grid)
    if job.model.networks:
        # Weights stay in float32, as in any mixed-precision training.
        networks = [build_network(name, part, "cpu", device, job.seed) for name, part in job.model.networks.items()]
        model: torch.nn.Module = _Networks(networks)
        shapes = [_middle_shape(job, network) for network in job.model.networks.values()]
        batch: Any = [item.inputs.random(shape, device, job.seed) for item, shape in zip(networks, shapes, strict=True)]
    else:
        with device:
            model = training.LanguageModel(read_config(job.model))
            batch = model.batch(settings.mbs, settings.seq_len)
    training.recompute_first_layers(model, settings.recompute_layers or 0)
    model, optimizer = accelerator.prepare(model.train(), training.make_optimizer(model, device))

    def step() -> None:
        for _ in range(settings.microbatches):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()

    return step


class _Networks(torch.nn.Module):
    """Gives a loss that reaches every output."""

    def __init__(self, networks: list[Network]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleDict({f"network_{network.name}": network.module for network in networks})
        self._inputs = [network.inputs for network in networks]

    def forward(self, batches: list[list[torch.Tensor]]) -> torch.Tensor:
        given = zip(self._inputs, self.parts.values(), batches, strict=True)
        leaves = pytree.tree_leaves([inputs.call(module, batch) for inputs, module, batch in given])
        losses = [leaf.float().square().mean() for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
        if not losses:
            raise Refused("no output of the model depends on a weight, so it cannot be trained")
        return torch.stack(losses).sum()


def _middle_shape(job: ProfileJob, network: NetworkSettings) -> dict[str, int]:
    """The middle of the grid, with the micro-batch along the inputs' first axis."""
    axes, shape = {**network.receives, **job.shape_grid.all_axes()}, {}
    for axis in network.axes:
        if axis == network.inputs[0].shape[0]:
            shape[axis] = job.profile.mbs
            continue
        usable = [size for size in sizes(axes.get(axis, [])) if size % network.multiple_of.get(axis, 1) == 0]
        if not usable:
            raise Refused(f"shape_grid has no size that the network takes along its axis '{axis}'")
        shape[axis] = usable[len(usable) // 2]
    return shape
