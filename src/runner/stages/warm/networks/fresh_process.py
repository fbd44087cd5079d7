"""The closing checks' other half: calling the networks in a process that has done nothing yet."""

import dataclasses
import functools
import importlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from runner.building.recording.findings import NetworkResult
from runner.building.target import timed
from runner.errors import Failed, Refused, one_line
from runner.formats import typed
from runner.formats.scratch import scratch_folder
from runner.process import events
from runner.process.interpreter import python_command
from runner.runtime.api import load
from runner.stages.warm.networks.context import Context, network_for
from runner.stages.warm.networks.plan import Shape
from runner.stages.warm.settings import CompileSettings, WarmJob
from runner.workload.hardware import Device, open_device
from runner.workload.networks import Network

Way = Literal["eager", "without_library", "package", "compile"]
# First calls are noisy: with no cache at all, one can take 1.4 times another.
_MIN_RATIO = 1.5
_MIN_SAVED_S = 0.05


@dataclass(frozen=True)
class Calls:
    # For each shape, in order. The first of all includes loading or compiling.
    seconds: list[float]
    graphs: int


def is_faster(cold_s: float, first_s: float) -> bool:
    return cold_s >= _MIN_RATIO * first_s and cold_s - first_s >= _MIN_SAVED_S


def all_faster(networks: Sequence[NetworkResult]) -> bool:
    return bool(networks) and all(
        is_faster(network.cold_call_s or 0, network.first_call_s or 0) for network in networks
    )


def call_in_fresh_process(
    context: Context,
    shapes: Mapping[str, Sequence[Shape]],
    way: Way = "eager",
    environment: Mapping[str, str] | None = None,
    label: str = "first call in a fresh process",
) -> dict[str, Calls]:
    task = events.Task(label, 1)
    with scratch_folder() as scratch:
        answer = scratch / "times.json"
        request = {"job": dataclasses.asdict(context.job), "shapes": shapes, "way": way, "answer": str(answer)}
        process = subprocess.run(
            python_command(__name__),
            input=json.dumps({**request, "cache_dir": context.result.cache_dir}),
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        sys.stderr.write(process.stderr)
        if process.returncode or not answer.exists():
            cause = (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            raise Failed(f"the {label} failed: {cause}")
        calls = {name: Calls(**network) for name, network in json.loads(answer.read_text()).items()}
    task.advance()
    return calls


def main() -> None:
    request = json.load(sys.stdin)
    job = typed.build(WarmJob, request["job"])
    device = open_device(job.device)
    # Start the device's libraries first: no cache saves that, and it would blur what the cache does save.
    torch.ones(8, 8, device=device.handle).mm(torch.ones(8, 8, device=device.handle)).sum().item()
    if request["way"] == "without_library":
        torch.backends.cudnn.enabled = False
    networks = {name: network_for(job, name, device) for name in request["shapes"]}
    calls = {
        name: vars(_call(job, networks[name], shapes, device, request)) for name, shapes in request["shapes"].items()
    }
    Path(request["answer"]).write_text(json.dumps(calls))


def _call(job: WarmJob, network: Network, shapes: list[Shape], device: Device, request: dict[str, Any]) -> Calls:
    way = request["way"]

    def prepare() -> Any:
        if way == "package":
            return load(request["cache_dir"], network.module, network.name)
        return compile_anew(network.module, job.warm.compile) if way == "compile" else network.module

    (callable_, preparing_s), seconds = timed(device.handle, prepare), []
    with grad_mode(job.warm.compile) if way == "compile" else torch.inference_mode():
        for shape in shapes:
            tensors = network.inputs.random(dict(zip(network.inputs.axes, shape, strict=True)), device.handle, seed=0)
            seconds.append(timed(device.handle, functools.partial(network.inputs.call, callable_, tensors))[1])
    if way == "package" and callable_.eager_calls:
        raise Failed(f"{network.name} ran eagerly instead of on its package")
    seconds[0] += preparing_s
    return Calls(seconds, graphs_so_far() if way == "compile" else 0)


def compile_anew(module: torch.nn.Module, settings: CompileSettings) -> Any:
    """With the program's options. Dynamo forgets what it has seen, as in a new process. The caches on disk stay."""
    if settings.backend.endswith("tensorrt") and importlib.util.find_spec("torch_tensorrt"):
        # Importing it registers the back end.
        importlib.import_module("torch_tensorrt")
    torch.compiler.reset()
    config = importlib.import_module("torch._dynamo.config")
    # Past its limit Dynamo would run eagerly without a word.
    changes = {"cache_size_limit": settings.recompile_limit, "fail_on_cache_limit_hit": True}
    for name, value in {**changes, "specialize_float": settings.specialize_float}.items():
        setattr(config, name, value)
    try:
        return torch.compile(module, **settings.arguments())
    except RuntimeError as error:
        raise Refused(f"warm.compile: {one_line(error)}") from error


def grad_mode(settings: CompileSettings) -> Any:
    return torch.inference_mode() if settings.grad_mode == "inference_mode" else torch.no_grad()


def graphs_so_far() -> int:
    """Of the function that has most, since the limit is for each function."""
    counts = importlib.import_module("torch._dynamo.convert_frame").FRAME_COMPILE_COUNTER
    return int(max(counts.values(), default=0))


def traced_twice_over_floats() -> bool:
    """Dynamo first takes floats for variables, and starts again once it finds that they are constants."""
    compiled = importlib.import_module("torch._dynamo.utils").get_compilation_metrics()
    return any(getattr(metrics, "tensorify_float_failure", None) is not None for metrics in compiled)
