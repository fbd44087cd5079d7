"""What only a process that has done nothing yet can show: the networks' first calls, and the files that MIOpen uses."""

import importlib.util
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import PIPE, run
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch

from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, MiopenTarget
from runner.building.target import timed
from runner.errors import Failed, refusing
from runner.formats.files import scratch_folder
from runner.process import events
from runner.process.descendants import python_command
from runner.runtime.api import load
from runner.stages.warm.networks.context import Context, network_for
from runner.stages.warm.networks.shapes import Shape
from runner.stages.warm.result import WarmResult
from runner.stages.warm.settings import CompileSettings, WarmJob
from runner.workload.hardware import open_device
from runner.workload.networks import Network

T = TypeVar("T")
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


def _run(work: Callable[[], T], environment: Mapping[str, str] | None, failure: str) -> T:
    """The work goes through a pipe, since a job may hold secrets."""
    with scratch_folder() as scratch:
        answer = scratch / "answer"
        process = run(python_command(__name__, str(answer)), input=pickle.dumps(work), env=environment, stderr=PIPE)
        printed = process.stderr.decode(errors="replace")
        sys.stderr.write(printed)
        if process.returncode or not answer.exists():
            cause = (printed.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            raise Failed(f"{failure}: {cause}")
        return cast(T, pickle.loads(answer.read_bytes()))


def main() -> None:
    work = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(work()))


def probe_miopen(device: torch.device) -> MiopenTarget:
    """Runs one convolution with empty folders. The files' names changed between releases, so seeing them is safest."""
    with scratch_folder() as scratch:
        empty = {name: tempfile.mkdtemp(dir=scratch) for name in (USER_DB_VARIABLE, KERNELS_VARIABLE)}
        _run(partial(_convolve_once, device), {**os.environ, **empty}, "MIOpen could not run one small convolution")
        find_db = next((path.name for path in scratch.rglob("*.ufdb.txt")), None)
        kernel_db = next((path.name for path in scratch.rglob("*.ukdb")), None)
    return replace(MiopenTarget.of(torch, device), find_db_name=find_db, kernel_db_name=kernel_db)


def _convolve_once(device: torch.device) -> None:
    # Unusual sizes, so that no shipped find-db has this problem and MIOpen has to store a result.
    weight = torch.ones(11, 7, 3, 3, device=device)
    torch.nn.functional.conv2d(torch.ones(1, 7, 13, 19, device=device), weight).sum().item()


def call_in_fresh_process(
    context: Context,
    shapes: Mapping[str, Sequence[Shape]],
    way: Way = "eager",
    environment: Mapping[str, str] | None = None,
    label: str = "first call in a fresh process",
) -> dict[str, Calls]:
    task = events.Task(label, 1)
    work = partial(_call_networks, context.job, shapes, way, str(context.result.cache_dir))
    calls = _run(work, environment, f"the {label} failed")
    task.advance()
    return calls


def _call_networks(job: WarmJob, shapes: Mapping[str, Sequence[Shape]], way: Way, cache_dir: str) -> dict[str, Calls]:
    device = open_device(job.device)
    # Start the device's libraries first: no cache saves that, and it would blur what the cache does save.
    torch.ones(8, 8, device=device.handle).mm(torch.ones(8, 8, device=device.handle)).sum().item()
    if way == "without_library":
        torch.backends.cudnn.enabled = False

    def prepare(network: Network) -> Any:
        if way == "package":
            return load(cache_dir, network.module, network.name)
        return compile_anew(network.module, job.warm.compile) if way == "compile" else network.module

    networks = [network_for(job, name, device) for name in shapes]
    calls = {}
    for network in networks:
        callable_, preparing_s = timed(device.handle, partial(prepare, network))
        seconds = []
        with grad_mode(job.warm.compile) if way == "compile" else torch.inference_mode():
            for shape in shapes[network.name]:
                tensors = network.inputs.random(dict(zip(network.inputs.axes, shape, strict=True)), device.handle, 0)
                seconds.append(timed(device.handle, partial(network.inputs.call, callable_, tensors))[1])
        if way == "package" and callable_.eager_calls:
            raise Failed(f"{network.name} ran eagerly instead of on its package")
        seconds[0] += preparing_s
        calls[network.name] = Calls(seconds, graphs_so_far() if way == "compile" else 0)
    return calls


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
    with refusing("warm.compile", RuntimeError):
        return torch.compile(module, **settings.arguments())


def grad_mode(settings: CompileSettings) -> Any:
    return torch.inference_mode() if settings.grad_mode == "inference_mode" else torch.no_grad()


def graphs_so_far() -> int:
    """Of the function that has most, since the limit is for each function."""
    counts = importlib.import_module("torch._dynamo.convert_frame").FRAME_COMPILE_COUNTER
    return int(max(counts.values(), default=0))
