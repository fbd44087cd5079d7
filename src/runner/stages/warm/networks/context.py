"""What each mode of the stage works with, and building a job's networks.

Convolution problems are a network of their own, whose one axis is a problem's number.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from runner.backends.fingerprint import HOST_FIELDS
from runner.backends.rocm.keys import DEFAULT_LAYOUTS, TORCH_TYPES, ConvProblem
from runner.backends.rocm.problems import NHWC_VARIABLE, memory_format_of
from runner.building.target import Budget
from runner.packages import weights
from runner.packages.inputs import Inputs
from runner.stages.warm.networks.shapes import NETWORK, PROBLEM_AXIS, Plan, listed_problems, replayable
from runner.stages.warm.result import ShapeTable, WarmResult
from runner.stages.warm.settings import WarmJob
from runner.workload.hardware import Device
from runner.workload.networks import Network, build_network


@dataclass(frozen=True)
class Context:
    job: WarmJob
    run_dir: Path
    device: Device
    work: list[tuple[Network, Plan]]
    table: ShapeTable
    result: WarmResult
    budget: Budget
    # Failed checks other than failed shapes.
    failures: list[str]


def network_key(context: Context, network: Network, *more: object) -> str:
    """Changes with the network's structure and inputs and with the device, and not with the weights or the host."""
    device = {name: fact for name, fact in context.device.fingerprint().items() if name not in HOST_FIELDS}
    facts = [network.class_name, weights.signature(network.module), asdict(network.inputs), device, *more]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def network_for(job: WarmJob, name: str, device: Device) -> Network:
    """The same in the warming process and in each fresh one."""
    if found := listed_problems(job.shape_grid):
        return replay_network(replayable(found), device.handle)
    return build_network(name, job.model.networks[name], device.backend.name, device.handle, job.seed)


@dataclass(frozen=True)
class ReplayInputs(Inputs):
    """A call's arguments are the problem, and then the convolution's input, weights and output."""

    problems: Sequence[ConvProblem] = field(default_factory=list)
    has_formulas = False

    @property
    def axes(self) -> tuple[str, ...]:
        return (PROBLEM_AXIS,)

    def empty(self, sizes: Mapping[str, Any], device: torch.device) -> list[Any]:
        problem = self.problems[sizes[PROBLEM_AXIS] - 1]
        (channels, size), (out_channels, out_size) = problem.input_and_output()
        shapes = [(problem.batch, channels, *size), (out_channels, channels // problem.groups, *problem.kernel)]
        if problem.direction != "F":
            shapes.append((problem.batch, out_channels, *out_size))
        layout = memory_format_of(problem)
        dtype = getattr(torch, TORCH_TYPES[problem.dtype])
        return [problem, *(torch.empty(shape, dtype=dtype, device=device, memory_format=layout) for shape in shapes)]

    def random(self, sizes: Mapping[str, int], device: torch.device, seed: int) -> list[Any]:
        """No key depends on values, so zeros will do."""
        problem, *tensors = self.empty(sizes, device)
        return [problem, *(tensor.zero_() for tensor in tensors)]

    def call(self, function: Any, tensors: Sequence[Any]) -> Any:
        problem, source, weight, *gradient = tensors
        geometry = (problem.stride, problem.padding, problem.dilation, False, [0] * len(problem.stride), problem.groups)
        if problem.direction == "F":
            return torch.ops.aten.convolution(source, weight, None, *geometry)
        wanted = [problem.direction == "B", problem.direction == "W", False]
        return torch.ops.aten.convolution_backward(*gradient, source, weight, None, *geometry, wanted)


def replay_network(problems: Sequence[ConvProblem], device: torch.device) -> Network:
    if any(problem.layout not in DEFAULT_LAYOUTS.values() for problem in problems):
        # The program that logged these problems must have had it set.
        os.environ[NHWC_VARIABLE] = "1"
    return Network(NETWORK, torch.nn.Identity(), ReplayInputs([], problems=problems), device)
