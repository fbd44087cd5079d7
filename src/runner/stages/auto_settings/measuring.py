"""`job=measure_device`: timing cut-down models on the local device, for a calibration file.

All ranks take their timings at once, as in training.
"""

import dataclasses
import functools
import itertools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from runner.building.target import timed
from runner.errors import Failed, one_line
from runner.process import events
from runner.stages.auto_settings.calibration.fit import calibrate_on
from runner.stages.auto_settings.calibration.scoring import MeasuredRun, Runs
from runner.stages.auto_settings.layouts import Candidate
from runner.stages.auto_settings.result import AutoSettingsResult
from runner.stages.auto_settings.settings import FIGURES, AutoSettingsJob
from runner.workload import training
from runner.workload.hardware import Device, open_device
from runner.workload.known_devices import recognise
from runner.workload.model.reading import architecture_of, read_config
from runner.workload.settings import DeviceSettings

_DEPTHS = (1, 3)
# By whether the device is an accelerator: the built-in Llamas' hidden and vocabulary sizes, and a batch's tokens.
_SIZES = {False: ((256, 2048), (384, 4096)), True: ((1024, 32000), (2048, 32000))}
_TOKENS = {False: (256, 512, 1024), True: (1024, 4096, 16384)}
# For links that one machine, or one rank, cannot measure: PCIe 4.0 and a 100 Gb/s network.
_ASSUMED = {"node_link_gb_s": 32.0, "network_gb_s": 12.5}
_ROUNDS = 5


class _Trials:
    """Each model is timed at each micro-batch size."""

    def __init__(self, job: AutoSettingsJob, is_accelerator: bool) -> None:
        llamas = [_llama(*sizes) for sizes in _SIZES[is_accelerator]]
        models = [read_config(job.model)] if job.model.is_transformer else llamas
        self.configs = [_cut(config, depth) for config in models for depth in _DEPTHS]
        self.seq_len = job.auto_settings.seq_len
        self.mbs = sorted({1, 2} | {max(tokens // self.seq_len, 1) for tokens in _TOKENS[is_accelerator]})[-3:]
        self.autocast = is_accelerator or job.memory.mixed_precision == "bf16"


def measure(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    ranks = job.auto_settings.devices
    # The last rank's device must be there too.
    open_device(dataclasses.replace(job.device, index=job.device.index + ranks - 1))
    device = open_device(job.device)
    events.record(device=device.facts())
    trials = _Trials(job, device.backend.is_accelerator)
    models = [architecture_of(config)[0] for config in trials.configs]
    figures = _time_on_ranks(job.device, ranks, trials)

    specifications, notes = _specifications(job, device, figures)
    measured = dataclasses.replace(job, device=specifications).changed("memory", runtime_gib=0)
    sizes = ("layers", "hidden", "ffn", "heads", "kv_heads", "vocab")
    runs = Runs([*sizes, "seq", "mbs", "step_s"], [], [], notes)
    for (model, mbs), step_s in zip(itertools.product(models, trials.mbs), figures["step_s"], strict=True):
        candidate = Candidate(trials.seq_len, (model.layers,), mbs)
        runs.rows.append(MeasuredRun(measured, model, candidate, None, {"step_s": step_s}))
        cells = [*(getattr(model, name) for name in sizes), trials.seq_len, mbs, step_s]
        runs.lines.append((list(map(str, cells)), None))
    precision = "bf16" if trials.autocast else "no"
    stored = {"specifications": dataclasses.asdict(specifications), "mixed_precision": precision}
    known = {}
    if ranks > 1:
        known["node_link_efficiency"] = figures["node_link_gb_s"] / (specifications.node_link_gb_s or 1)
    return calibrate_on(measured, runs, stored, run_dir, known)


def _llama(hidden: int, vocab: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": hidden * 11 // 4,
        "vocab_size": vocab,
        "num_attention_heads": 8 if hidden < 1024 else hidden // 128,
        "num_key_value_heads": 4,
    }


def _cut(config: dict[str, Any], depth: int) -> dict[str, Any]:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    short = {name: value for name, value in text.items() if name not in ("n_layer", "layer_types")}
    return {"model_type": config["model_type"], **short, "num_hidden_layers": depth}


def _specifications(job: AutoSettingsJob, device: Device, figures: dict[str, Any]) -> tuple[DeviceSettings, list[str]]:
    """A device that is described already keeps its figures, since a job may name it and use this file."""
    links = f", and its ranks exchange {figures['node_link_gb_s']:,.3g} GB/s" if "node_link_gb_s" in figures else ""
    speed = f"{figures['peak_tflops']:,.3g} TFLOP/s and {figures['memory_gb_s']:,.0f} GB/s"
    notes = [f"{device.name} reaches {speed}{links}."]
    if job.has_figures:
        return dataclasses.replace(job.device, env={}), notes
    if known := recognise(device.name, figures["memory_gib"]):
        return known, notes
    found = {name: float(f"{figures[name]:.4g}") for name in FIGURES if name in figures}
    given = {name: value for name in FIGURES if (value := getattr(job.device, name))}
    values: dict[str, Any] = {**_ASSUMED, **found, **given}
    if assumed := sorted(values.keys() - found.keys() - given.keys()):
        notes.append(f"Not measured, and assumed: {', '.join(f'device.{name}={values[name]:g}' for name in assumed)}.")
    return DeviceSettings(backend=device.backend.name, name=job.device.name or device.backend.name, **values), notes


def _repeated_seconds(device: Device, work: Callable[[], object]) -> list[float]:
    return [timed(device.handle, work)[1] for _ in range(2 * _ROUNDS)]


def peak_tflops(device: Device, autocast: bool) -> float:
    size = 8192 if device.backend.is_accelerator else 1024
    matrix = torch.randn(size, size, device=device.handle, dtype=torch.bfloat16 if autocast else torch.float32)
    return 2 * size**3 / min(_repeated_seconds(device, lambda: matrix @ matrix)) / 1e12


def memory_gb_s(device: Device) -> float:
    """On a tensor that is larger than any cache. Each element is read and written."""
    values = torch.zeros(2**28 if device.backend.is_accelerator else 2**26, device=device.handle)
    return 2 * values.nbytes / min(_repeated_seconds(device, lambda: values.add_(1))) / 1e9


def bus_gb_s(device: Device) -> float:
    """What one rank sends in one direction during an all-reduce."""
    ranks = dist.get_world_size()
    values = torch.zeros(2**26 if device.backend.is_accelerator else 2**22, device=device.handle)
    seconds = statistics.median(_repeated_seconds(device, lambda: dist.all_reduce(values)))
    return 2 * values.nbytes * (1 - 1 / ranks) / seconds / 1e9


def _step_seconds(device: Device, config: dict[str, Any], trials: _Trials) -> list[float]:
    """One model's median step at each micro-batch size. The sizes take turns, so a slow moment hits all."""
    with device.handle:
        model = training.LanguageModel(config).train()
        batches = [model.batch(mbs, trials.seq_len) for mbs in trials.mbs]
    optimizer = training.make_optimizer(model, device.handle)

    def step(batch: torch.Tensor) -> None:
        with torch.autocast(device.handle.type, torch.bfloat16, enabled=trials.autocast):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = [functools.partial(step, batch) for batch in batches]
    # The first round pays for choosing kernels and for the optimizer's state.
    rounds = [[timed(device.handle, work)[1] for work in steps] for _ in range(1 + _ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _time_on_ranks(settings: DeviceSettings, ranks: int, trials: _Trials) -> dict[str, Any]:
    """The first rank's figures, with `step_s` for each trial."""
    if ranks == 1:
        return _time(open_device(settings), 1, trials)
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_as_rank, (settings, ranks, trials, Path(folder)), ranks)
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            raise Failed(f"rank {error.error_index} failed: {str(error).strip().splitlines()[-1]}") from error
        return dict(json.loads(Path(folder, "0.json").read_text()))


def _as_rank(rank: int, settings: DeviceSettings, ranks: int, trials: _Trials, folder: Path) -> None:
    device = open_device(dataclasses.replace(settings, index=settings.index + rank))
    library = dist.get_default_backend_for_device(device.handle)
    dist.init_process_group(library, f"file://{folder / 'store'}", rank=rank, world_size=ranks)
    figures = {"node_link_gb_s": bus_gb_s(device), **_time(device, ranks, trials)}
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def _time(device: Device, ranks: int, trials: _Trials) -> dict[str, Any]:
    task = events.Task("timing cut-down models", len(trials.configs))
    if "OMP_NUM_THREADS" not in os.environ:
        # As under accelerate's launcher, and so in `profile_model`.
        torch.set_num_threads(1)
    figures = {
        "memory_gib": device.memory_gib(ranks),
        "peak_tflops": peak_tflops(device, trials.autocast),
        "memory_gb_s": memory_gb_s(device),
    }
    step_s = []
    for config in trials.configs:
        device.release_memory()
        try:
            step_s += _step_seconds(device, config, trials)
        except torch.OutOfMemoryError as error:
            raise Failed(f"a cut-down model does not fit; give a narrower one ({one_line(error)})") from error
        task.advance()
    return {**figures, "step_s": step_s}
