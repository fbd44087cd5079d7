"""The timings that each rank takes on its own device. All ranks take them at once, as in training."""

import dataclasses
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing

from runner.errors import Failed, one_line
from runner.process import events
from runner.workload import training
from runner.workload.hardware import Device, open_device
from runner.workload.settings import DeviceSettings

_ROUNDS = 5
_FLOAT_BYTES = 4


class CutDownRun(NamedTuple):
    config: dict[str, Any]
    mbs: int
    seq_len: int


def _seconds(device: Device, work: Callable[[], object]) -> float:
    device.synchronize()
    started = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - started


def _best_seconds(device: Device, work: Callable[[], object]) -> float:
    return min(_seconds(device, work) for _ in range(2 * _ROUNDS))


def peak_tflops(device: Device, autocast: bool) -> float:
    size = 8192 if device.backend.is_accelerator else 1024
    matrix = torch.randn(size, size, device=device.handle, dtype=torch.bfloat16 if autocast else torch.float32)
    return 2 * size**3 / _best_seconds(device, lambda: matrix @ matrix) / 1e12


def memory_gb_s(device: Device) -> float:
    """On a tensor that is larger than any cache. Each element is read and written."""
    values = torch.zeros(2**28 if device.backend.is_accelerator else 2**26, device=device.handle)
    return 2 * values.nbytes / _best_seconds(device, lambda: values.add_(1)) / 1e9


def memory_gib(device: Device, ranks: int) -> float:
    if device.backend.is_accelerator:
        return float(torch.get_device_module(device.handle).get_device_properties(device.handle).total_memory / 2**30)
    return psutil.virtual_memory().total / ranks / 2**30


def bus_gb_s(device: Device) -> float:
    """What one rank sends in one direction during an all-reduce."""
    ranks = dist.get_world_size()
    values = torch.zeros((2**28 if device.backend.is_accelerator else 2**24) // _FLOAT_BYTES, device=device.handle)
    seconds = statistics.median(_seconds(device, lambda: dist.all_reduce(values)) for _ in range(2 * _ROUNDS))
    return 2 * values.nbytes * (1 - 1 / ranks) / seconds / 1e9


def _step_seconds(device: Device, trials: Sequence[CutDownRun], autocast: bool) -> list[float]:
    """The median step of each trial, which must all be of one model. They take turns, so a slow moment hits all."""
    with device.handle:
        model = training.LanguageModel(trials[0].config).train()
        batches = [model.batch(trial.mbs, trial.seq_len) for trial in trials]
    optimizer = training.make_optimizer(model, device.handle)

    def step(batch: torch.Tensor) -> None:
        with torch.autocast(device.handle.type, torch.bfloat16, enabled=autocast):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # The first round pays for choosing kernels and for the optimizer's state.
    rounds = [[_seconds(device, functools.partial(step, batch)) for batch in batches] for _ in range(1 + _ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


Trials = Sequence[Sequence[CutDownRun]]


def time_on_ranks(settings: DeviceSettings, ranks: int, trials: Trials, autocast: bool) -> dict[str, Any]:
    """The first rank's figures, with `step_s` for each trial. `trials` has a list for each model."""
    if ranks == 1:
        return _time(open_device(settings), 1, trials, autocast, events.Task("timing cut-down models", len(trials)))
    with tempfile.TemporaryDirectory() as folder:
        arguments = (settings, ranks, trials, autocast, Path(folder))
        try:
            torch.multiprocessing.start_processes(_as_rank, arguments, ranks, start_method="spawn")
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            raise Failed(f"rank {error.error_index} failed: {str(error).strip().splitlines()[-1]}") from error
        figures: dict[str, Any] = json.loads(Path(folder, "0.json").read_text())
        return figures


def _as_rank(rank: int, settings: DeviceSettings, ranks: int, trials: Trials, autocast: bool, folder: Path) -> None:
    device = open_device(dataclasses.replace(settings, index=settings.index + rank))
    library = dist.get_default_backend_for_device(device.handle)
    dist.init_process_group(library, f"file://{folder / 'store'}", rank=rank, world_size=ranks)
    figures = {"node_link_gb_s": bus_gb_s(device), **_time(device, ranks, trials, autocast, None)}
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def _time(device: Device, ranks: int, trials: Trials, autocast: bool, task: events.Task | None) -> dict[str, Any]:
    if "OMP_NUM_THREADS" not in os.environ:
        # As under accelerate's launcher, and so in `profile_model`.
        torch.set_num_threads(1)
    figures = {
        "memory_gib": memory_gib(device, ranks),
        "peak_tflops": peak_tflops(device, autocast),
        "memory_gb_s": memory_gb_s(device),
    }
    step_s = []
    for of_one_model in trials:
        device.release_memory()
        try:
            step_s += _step_seconds(device, of_one_model, autocast)
        except torch.OutOfMemoryError as error:
            raise Failed(f"a cut-down model does not fit; give a narrower one ({one_line(error)})") from error
        if task:
            task.advance()
    return {**figures, "step_s": step_s}
