"""`memory=torch`: the micro-batch and recompute count for plain PyTorch, on one device or under DDP.

The peak memory comes from three short versions of the real model, which run on fake tensors. Within one phase of a
step, memory is linear in the number of recomputed and of kept layers, so each phase is extended to the whole model by
itself; the peak moves between phases and could not be.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # In torch 2.6 its first import fails if that happens while a model is being built.
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from runner.errors import Refused, refusing
from runner.process import events
from runner.stages.auto_settings.calibration.stored import Calibration, calibration_for, own_calibration
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.memory_model import GIB, Footprint
from runner.stages.auto_settings.cost.pricing import Prices, layout_of
from runner.stages.auto_settings.layouts import Candidate
from runner.stages.auto_settings.result import MEMORY_PARTS, AutoSettingsResult, Layout
from runner.stages.auto_settings.search.ranking import add_ranges_and_cost, batch_splits, conclude, no_layout
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload import training
from runner.workload.model.architecture import Architecture
from runner.workload.model.reading import architecture_of, read_config

_FLOAT_BYTES = 4
# Recomputed and kept layers of the three short models. Two of a kind show both ends of a stretch of them.
_SHORT = ((2, 2), (3, 2), (2, 3))
_PARAMETERS = "parameters"


class _Watcher(TorchDispatchMode):
    """Adds up the storages that are alive, and keeps the highest sum of each phase."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phase = "setting up"
        self.peaks: dict[str, float] = defaultdict(float)
        self._alive: dict[int, int] = {}
        self._total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                self._total += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.start_phase(self.phase)
        return output

    def start_phase(self, phase: str) -> None:
        self.phase = phase
        self.peaks[phase] = max(self.peaks[phase], self._total)

    def _free(self, key: int) -> None:
        self._total -= self._alive.pop(key)


class Peaks:
    def __init__(self, config: dict[str, Any], mbs: int, seq_len: int, autocast: bool) -> None:
        with refusing("this model cannot run on fake tensors, as one that routes by its data cannot", RuntimeError):
            runs = [_run(config, recomputed, kept, mbs, seq_len, autocast) for recomputed, kept in _SHORT]
        solve = np.linalg.inv([(1, *counts) for counts in _SHORT])
        phases = [phase for phase in runs[0] if "setting" not in phase and "middle" not in phase]
        # For each phase: bytes with no layers, and for each recomputed and each kept layer.
        self._planes = {phase: solve @ [run[phase] for run in runs] for phase in phases}

    def parameters(self, layers: int) -> int:
        return round(float(self._planes[_PARAMETERS] @ (1, 0, layers)))

    def highest(self, recomputed: int, kept: int, microbatches: int) -> tuple[float, str]:
        """The peak and its phase. A later micro-batch finds the gradients there already."""
        absent = {"recomputed": not recomputed, "kept": not kept, "later": microbatches == 1, _PARAMETERS: True}
        return max(
            (float(plane @ (1, recomputed, kept)), phase)
            for phase, plane in self._planes.items()
            if not any(absent.get(word) for word in phase.split())
        )


def _layer_count(config: dict[str, Any]) -> int:
    with torch.device("meta"):
        layers = training.layers_of(training.LanguageModel(config))
    if len({sum(weight.numel() for weight in layer.parameters()) for layer in layers}) != 1:
        raise Refused("memory=torch needs a model whose layers are all of one size")
    return len(layers)


def _run(
    config: dict[str, Any], recomputed: int, kept: int, mbs: int, seq_len: int, autocast: bool
) -> dict[str, float]:
    short = {name: value for name, value in config.items() if name not in ("n_layer", "layer_types")}
    with _no_packing_check(), FakeTensorMode(allow_non_fake_inputs=True), _Watcher() as watcher:
        model = training.LanguageModel({**short, "num_hidden_layers": recomputed + kept}).train()
        training.recompute_first_layers(model, recomputed)
        optimizer = training.make_optimizer(model, torch.device("cpu"))
        batch = model.batch(mbs, seq_len)
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        names = ["bottom recomputed", *["middle"] * (recomputed - 2), "top recomputed"]
        names += ["bottom kept", *["middle"] * (kept - 2), "top kept"]
        for turn in ("first", "later"):
            with _phases_marked(training.layers_of(model), [f"{turn} {name}" for name in names], turn, watcher):
                watcher.start_phase(f"{turn} forward")
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = model(batch)
                watcher.start_phase(f"{turn} loss backward")
                loss.backward()
                del loss
        watcher.start_phase("optimizer")
        optimizer.step()
        return {**watcher.peaks, _PARAMETERS: sum(weight.numel() for weight in model.parameters())}


@contextmanager
def _phases_marked(layers: list[torch.nn.Module], names: list[str], turn: str, watcher: _Watcher) -> Iterator[None]:
    """A layer's backward pass begins when its output's gradient arrives."""

    def on_gradient(tensors: Any, phase: str) -> None:
        first = next(leaf for leaf in pytree.tree_leaves(tensors) if torch.is_tensor(leaf))
        first.register_hook(lambda _: watcher.start_phase(phase))

    with ExitStack() as hooks:
        for layer, name in zip(layers, names, strict=True):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output, name=name: on_gradient(output, name)))
        embedding = f"{turn} embedding"
        hooks.enter_context(layers[0].register_forward_pre_hook(lambda _, inputs: on_gradient(inputs, embedding)))
        hooks.enter_context(layers[-1].register_forward_hook(lambda *_: watcher.start_phase(f"{turn} loss")))
        yield


def _no_packing_check() -> Any:
    """On fake tensors transformers cannot rule out packed sequences, and builds a mask that a real run does without."""
    if not find_spec("transformers.masking_utils"):
        return nullcontext()
    return mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None, create=True)


def plan(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    calibration = calibration_for(job)
    result = AutoSettingsResult(calibration.calibrated, job.cap_gib, job.limit_gib)
    settings = job.auto_settings
    config = read_config(job.model)
    layers = _layer_count(config)
    splits = batch_splits(job, settings.devices) if settings.pin.dp in (None, settings.devices) else []
    if not splits:
        raise no_layout(job, None)
    model, timing = _model_to_time(job, config, calibration)
    layouts: list[Layout] = []
    # By micro-batch size.
    stages = {}
    seconds = {}
    task = events.Task("measuring on fake tensors", len(splits))
    for mbs, microbatches in splits:
        # Where even full recomputing does not fit, a larger micro-batch will not either.
        if not layouts or layouts[-1].fits:
            peaks = Peaks(config, mbs, settings.seq_len, job.memory.mixed_precision == "bf16")
            result.parameters = peaks.parameters(layers)
            candidate = Candidate(settings.seq_len, (layers,), mbs, microbatches, settings.devices)
            layout, stages[mbs] = _fewest_that_fit(job, peaks, candidate, calibration.coefficients)
            layouts.append(layout)
            if model:
                candidate = candidate._replace(recomputed=layout.recompute_layers[0])
                prices = Prices(Footprint(job, model, [candidate]), calibration.coefficients)
                prices.add_speed(0, layout)
                seconds[mbs] = prices.seconds(0)
        task.advance()
    # Without hardware specifications: the least recomputing, and then the fewest passes.
    layouts.sort(key=lambda one: (not one.fits, one.step_s or 0, one.recompute_layers, -one.mbs))
    result.stages = [stages[layouts[0].mbs]]
    result.time = seconds.get(layouts[0].mbs, {})
    result.layouts_priced = len(layouts)
    result.layouts_fitting = sum(layout.fits for layout in layouts)
    result.notes = [f"Memory was measured on fake tensors, with the CPU's kernels and fused AdamW; {timing}."]
    # The count is exact for the CPU's kernels. A GPU's kernels and allocator are assumed to stay within a tenth.
    factors = dict.fromkeys(("allocated_gib", "reserved_gib"), 1.01 if job.is_on_cpu else 1.1)
    if model:
        factors["step_s"] = calibration_for(job, model).range_factors["step_s"]
    add_ranges_and_cost(job, layouts, factors)
    best = conclude(job, layouts, [], result, run_dir)
    chosen = {"nproc": best.dp, "mbs": best.mbs, "microbatches": best.microbatches, "seq_len": settings.seq_len}
    words = {**chosen, "recompute_layers": best.recompute_layers[0], "mixed_precision": job.memory.mixed_precision}
    result.framework_settings = " \\\n".join(f"profile.{name}={value}" for name, value in words.items())
    return result


def _fewest_that_fit(
    job: AutoSettingsJob, peaks: Peaks, candidate: Candidate, coefficients: Coefficients
) -> tuple[Layout, dict[str, float]]:
    pin = job.auto_settings.pin
    layers = candidate.split[0]
    pinned = {"none": 0, "full": layers}.get(pin.recompute or "", pin.recompute_layers)
    weights = _FLOAT_BYTES * peaks.parameters(layers) / GIB
    # DDP's buckets are a second copy of the gradients.
    buckets = weights if candidate.dp > 1 else 0
    # The CPU's allocator keeps no reserve.
    slack = coefficients["activation_slack"] if job.has_figures and not job.is_on_cpu else 0.0
    for count in range(layers + 1) if pinned is None else [min(pinned, layers)]:
        peak, phase = peaks.highest(count, layers - count, candidate.microbatches)
        allocated = peak / GIB + buckets
        reserved = allocated + slack * (peak / GIB - 3 * weights)
        if reserved <= job.limit_gib:
            break
    gradients = weights * any(word in phase for word in ("later", "optimizer", "embedding"))
    parts = (weights, gradients, 2 * weights, max(peak / GIB - 3 * weights - gradients, 0), 0, buckets)
    stage = {f"{name}_gib": part for name, part in zip(MEMORY_PARTS, parts, strict=True)}
    stage.update(allocated_gib=allocated, reserved_gib=reserved)
    return layout_of(job, candidate, [count], allocated, reserved), stage


def _model_to_time(
    job: AutoSettingsJob, config: dict[str, Any], calibration: Calibration
) -> tuple[Architecture | None, str]:
    """None where no time can be predicted, and in both cases what the time rests on."""
    users_file = own_calibration(job)
    # A maker's peak is for 16 bits.
    needed = (users_file.mixed_precision if users_file else None) or "bf16"
    if not job.has_figures:
        return None, "time needs the device's specifications, which job=measure_device finds"
    if job.memory.mixed_precision != needed:
        return None, f"time is predicted only with memory.mixed_precision={needed}"
    try:
        model, _ = architecture_of(config)
    except Refused as refusal:
        return None, f"time is not predicted, since {refusal}"
    return model, f"time rests on {'the measured runs' if calibration.calibrated else 'assumptions alone'}"
