"""The closing check: how long a first call takes in a fresh process."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from runner import events, typed
from runner.caches.loading import load
from runner.errors import Failed
from runner.interpreter import python_command
from runner.stages.warm.context import Context
from runner.stages.warm.plan import Shape
from runner.stages.warm.settings import WarmJob
from runner.stages.warm.timing import timed
from runner.workload.hardware import Device, open_device
from runner.workload.networks import Network, build_network

# First calls are noisy: with no cache at all, one can take 1.4 times another.
_LEAST_RATIO = 1.5
_LEAST_SAVED_S = 0.05


def is_gain(cold_s: float, first_s: float) -> bool:
    return cold_s >= _LEAST_RATIO * first_s and cold_s - first_s >= _LEAST_SAVED_S


def time_first_calls(
    context: Context,
    shapes: Mapping[str, Shape],
    packages: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> dict[str, float]:
    """Seconds for each network's shape, through `runner.load` if a folder of `packages` is given."""
    task = events.Task("first call in a fresh process" + (", with no cache" if environment else ""), 1)
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "times.json")
        request = {
            "job": dataclasses.asdict(context.job),
            "shapes": shapes,
            "packages": packages and str(packages),
            "answer": str(answer),
        }
        process = subprocess.run(
            python_command(__name__),
            input=json.dumps(request),
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        sys.stderr.write(process.stderr)
        if process.returncode or not answer.exists():
            cause = (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            raise Failed(f"the first call in a fresh process failed: {cause}")
        times: dict[str, float] = json.loads(answer.read_text())
    task.advance()
    return times


def main() -> None:
    request = json.load(sys.stdin)
    job = typed.build(WarmJob, request["job"])
    device = open_device(job.device)
    # Start the device's libraries first: no cache saves that, and it would blur what the cache does save.
    torch.ones(8, 8, device=device.handle).mm(torch.ones(8, 8, device=device.handle)).sum().item()
    times = {}
    for name, shape in request["shapes"].items():
        network = build_network(name, job.model.networks[name], device.backend, device.handle, job.seed)
        times[name] = _first_call(network, dict(zip(network.inputs.axes, shape, strict=True)), device, request)
    Path(request["answer"]).write_text(json.dumps(times))


def _first_call(network: Network, sizes: dict[str, int], device: Device, request: dict[str, str]) -> float:
    tensors = network.inputs.random(sizes, device.handle, seed=0)

    def call() -> None:
        packaged = load(request["packages"], network.module, network.name) if request["packages"] else None
        with torch.inference_mode():
            network.inputs.call(network.module if packaged is None else packaged, tensors)
        if packaged is not None and packaged.eager_calls:
            raise Failed(f"{network.name} ran eagerly instead of on its package")

    return timed(device, call)[1]
