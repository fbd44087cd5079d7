"""`memory=torch`: the micro-batch and recompute count for plain PyTorch, on one device or under DDP."""

from pathlib import Path
from typing import Any

from runner.backends.registry import BACKENDS
from runner.errors import Refused
from runner.process import events
from runner.stages.auto_settings.calibration.stored import Calibration, own_calibration
from runner.stages.auto_settings.cost import torch_memory
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import Footprint
from runner.stages.auto_settings.cost.memory_model import GIB
from runner.stages.auto_settings.cost.pricing import Prices, layout_of
from runner.stages.auto_settings.layouts import Candidate
from runner.stages.auto_settings.result import MEMORY_PARTS, AutoSettingsResult, Layout
from runner.stages.auto_settings.search.ranking import add_ranges_and_cost, batch_splits, conclude, no_layout
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Architecture
from runner.workload.model.reading import architecture_of
from runner.workload.transformer_config import read_config

_FLOAT_BYTES = 4


def plan(job: AutoSettingsJob, calibration: Calibration, result: AutoSettingsResult, run_dir: Path) -> None:
    settings = job.auto_settings
    config = read_config(job.model)
    layers = torch_memory.layer_count(config)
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
            peaks = torch_memory.measure(config, mbs, settings.seq_len, job.memory.mixed_precision == "bf16")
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
    factors = dict.fromkeys(("allocated_gib", "reserved_gib"), 1.01 if _is_on_cpu(job) else 1.1)
    if model:
        factors["step_s"] = calibration.range_factors(model)["step_s"]
    add_ranges_and_cost(job, layouts, factors)
    best = conclude(job, layouts, [], result, run_dir)
    chosen = {"nproc": best.dp, "mbs": best.mbs, "microbatches": best.microbatches, "seq_len": settings.seq_len}
    words = {**chosen, "recompute_layers": best.recompute_layers[0], "mixed_precision": job.memory.mixed_precision}
    result.framework_settings = " \\\n".join(f"profile.{name}={value}" for name, value in words.items())


def _fewest_that_fit(
    job: AutoSettingsJob, peaks: torch_memory.Peaks, candidate: Candidate, coefficients: Coefficients
) -> tuple[Layout, dict[str, float]]:
    pin = job.auto_settings.pin
    layers = candidate.split[0]
    pinned = {"none": 0, "full": layers}.get(pin.recompute or "", pin.recompute_layers)
    weights = _FLOAT_BYTES * peaks.parameters(layers) / GIB
    # DDP's buckets are a second copy of the gradients.
    buckets = weights if candidate.dp > 1 else 0
    # The CPU's allocator keeps no reserve.
    slack = coefficients["activation_slack"] if job.has_figures and not _is_on_cpu(job) else 0.0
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


def _is_on_cpu(job: AutoSettingsJob) -> bool:
    backend = BACKENDS.get(job.device.backend)
    return backend is not None and not backend.is_accelerator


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
