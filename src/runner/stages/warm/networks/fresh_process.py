"""The closing checks' other half: calling the networks in a process that has done nothing yet."""

import functools
import importlib.util
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE, run
from typing import Any, Literal, NamedTuple

import torch

from runner.building.target import timed
from runner.errors import Failed, Refused, one_line
from runner.formats import typed
from runner.formats.files import scratch_folder
from runner.process import events
from runner.process.interpreter import python_command
from runner.runtime.api import load
from runner.stages.warm.networks.context import Context, network_for
from runner.stages.warm.networks.plan import Shape
from runner.stages.warm.result import WarmResult
from runner.stages.warm.settings import CompileSettings, WarmJob
from runner.workload.hardware import Device, open_device
from runner.workload.networks import Network

Way = Literal["eager", "without_library", "package", "compile"]
# First calls are noisy: with no cache at all, one can take 1.4 times another.
_MIN_RATIO = 1.5
_MIN_SAVED_S = 0.05


class Calls(NamedTuple):
    # For each shape, in order. The first of all includes loading or compiling.
    seconds: list[float]
    graphs: int


def is_faster(cold_s: float, first_s: float) -> bool:
    return cold_s >= _MIN_RATIO * first_s and cold_s - first_s >= _MIN_SAVED_S


def record_first_calls(result: WarmResult, calls: Mapping[str, Calls]) -> None:
    """The networks' `cold_call_s` must be known. The cache is persistent if it made each of them faster."""
    result.persistent = bool(calls)
    for name, its_calls in calls.items():
        network = result.networks[name]
        network.first_call_s = its_calls.seconds[0]
        if not is_faster(network.cold_call_s or 0, network.first_call_s):
            result.persistent = False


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
        request = {"job": asdict(context.job), "shapes": shapes, "way": way, "answer": str(answer)}
        text = json.dumps({**request, "cache_dir": context.result.cache_dir})
        process = run(python_command(__name__), input=text, env=environment, stderr=PIPE, text=True, errors="replace")
        sys.stderr.write(process.stderr)
        if process.returncode or not answer.exists():
            cause = (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            raise Failed(f"the {label} failed: {cause}")
        calls = {name: Calls(*network) for name, network in json.loads(answer.read_text()).items()}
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
    calls = {name: _call(job, network, device, request) for name, network in networks.items()}
    Path(request["answer"]).write_text(json.dumps(calls))


def _call(job: WarmJob, network: Network, device: Device, request: dict[str, Any]) -> Calls:
    way = request["way"]

    def prepare() -> Any:
        if way == "package":
            return load(request["cache_dir"], network.module, network.name)
        return compile_anew(network.module, job.warm.compile) if way == "compile" else network.module

    callable_, preparing_s = timed(device.handle, prepare)
    seconds = []
    with grad_mode(job.warm.compile) if way == "compile" else torch.inference_mode():
        for shape in request["shapes"][network.name]:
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
    config: Any = importlib.import_module("torch._dynamo.config")
    config.cache_size_limit = settings.recompile_limit
    # Past its limit Dynamo would run eagerly without a word.
    config.fail_on_cache_limit_hit = True
    config.specialize_float = settings.specialize_float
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
