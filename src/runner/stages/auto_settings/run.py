"""The auto-settings stage: find the fastest layout that fits and write its settings, or hand over to another task.

Where nothing fits, or nothing is sure to, it offers remedies: overrides that a new search has checked.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from runner.display.numbers import duration
from runner.formats import typed
from runner.formats.files import absolute, hash_path, shipped, write_text
from runner.stages.auto_settings.calibration import scoring, stored
from runner.stages.auto_settings.calibration.stored import Calibration
from runner.stages.auto_settings.frameworks import FRAMEWORKS
from runner.stages.auto_settings.result import SAFE_SETTINGS_FOLDER, SETTINGS_FOLDER, AutoSettingsResult
from runner.stages.auto_settings.search.ranking import Search, add_ranges_and_cost, conclude, no_layout
from runner.stages.auto_settings.serving import plan as serving_plan
from runner.stages.auto_settings.serving import runs as serving_runs
from runner.stages.auto_settings.settings import AutoSettingsJob, MemorySettings, Pin
from runner.stages.auto_settings.writers import megatron, nanotron, torchtitan, trainer
from runner.stages.auto_settings.writers.writer import Training, Written
from runner.workload.model.architecture import Architecture, Details
from runner.workload.model.reading import architecture_of, position_notes, read_config

# The share of the memory from which the logits are worth a word.
_MANY_LOGITS = 0.25
# A searched layout may well beat the measured ones by this much.
_PLAUSIBLE_LEAD = 1.1
_DOUBLINGS = 10
# Each framework that has settings, by its name in `FRAMEWORKS`.
_WRITERS = {
    "megatron": megatron.write_for_megatron,
    "mindspeed": megatron.write_for_mindspeed,
    "nanotron": nanotron.write,
    "fsdp": trainer.write_for_fsdp,
    "deepspeed": trainer.write_for_deepspeed,
    "torchtitan": torchtitan.write,
}


def run(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    # Only the parts that need torch or scipy import them, since that takes longer than a search.
    if job.auto_settings.task == "measure":
        from runner.stages.auto_settings.measuring import measure

        return measure(job, run_dir)
    if job.auto_settings.reads_table:
        path = absolute(job.auto_settings.runs or "")
        runs = serving_runs.read_runs(path, job) if job.is_serving else scoring.read_runs(path, job)
        if job.auto_settings.task == "score":
            return scoring.score(runs, run_dir)
        from runner.stages.auto_settings.calibration.fit import calibrate_on

        return calibrate_on(job, runs, {"table": path.name, "table_sha256": hash_path(path)}, run_dir)

    job, called = stored.with_local_device(job)
    job.check_device(called)
    stored.check_own_calibration([job])
    if job.is_serving:
        return serving_plan.plan(job, run_dir)
    if job.framework.is_measured:
        from runner.stages.auto_settings.search import choose_for_torch

        return choose_for_torch.plan(job, run_dir)
    return _plan(job, run_dir)


def _plan(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    config = read_config(job.model)
    # The frameworks with adapters are those that train transformers' own modules.
    model, notes = architecture_of(config, with_modules=job.framework.has_adapters)
    calibration = stored.calibration_for(job, model)
    result = AutoSettingsResult(calibration.calibrated, job.cap_gib, job.limit_gib, notes=calibration.notes)
    result.parameters = model.parameters
    result.notes += [*notes, *position_notes(config, job.auto_settings.seq_len), *_setting_notes(job, model)]
    search = Search(job, model, calibration.coefficients).run()
    if not search.candidates:
        raise no_layout(job, model)
    prices = search.prices(search.best())
    layouts = prices.layouts()
    factors = calibration.range_factors
    add_ranges_and_cost(job, layouts, factors)
    result.layouts_priced = len(search.candidates)
    result.layouts_fitting = search.fitting
    result.stages = prices.stages(0)
    result.time = prices.seconds(0)
    best = conclude(job, layouts, _remedies(job, model), result, run_dir)
    training = Training(job, model, Details(config), best, run_dir / SETTINGS_FOLDER)
    written = _write_settings(training)
    result.framework_settings = next(iter(written.files.values()))
    if (best.reserved_high_gib or 0) > job.cap_gib:
        # With this margin, a layout fits only if its whole range does. It may recompute more for that.
        careful_job = job.changed("memory", margin=1 - 1 / factors["reserved_gib"])
        careful = Search(careful_job, model, calibration.coefficients)
        careful.add(search.best(search.fitting))
        # Where none is sure to fit, the first is the one that needs least memory.
        prices = careful.prices(careful.best(rows=1))
        safe = dataclasses.replace(prices.layouts()[0], fits=True)
        add_ranges_and_cost(job, [safe], factors)
        if safe.reserved_gib < best.reserved_gib:
            result.safe = safe
            result.safe_stages = prices.stages(0)
            result.safe_time = prices.seconds(0)
            training = dataclasses.replace(training, layout=safe, folder=run_dir / SAFE_SETTINGS_FOLDER)
            result.safe_settings = next(iter(_write_settings(training).files.values()))
        if not careful.fitting:
            enough = math.ceil(100 * (safe.reserved_high_gib or 0)) / 100
            result.remedies = [*_remedies(careful_job, model, across_frameworks=False), f"memory.cap_gib={enough:g}"]
    result.notes += _layout_notes(training, written, result.safe_stages or result.stages, calibration)
    return result


def _layout_notes(
    training: Training, written: Written, stages: list[dict[str, float]], calibration: Calibration
) -> Iterator[str]:
    job, layout = training.job, training.layout
    logits_gib = max(stage["logits_gib"] for stage in stages)
    if "chunked" in job.framework.losses and job.loss != "chunked" and logits_gib > _MANY_LOGITS * layout.reserved_gib:
        yield f"The logits take {logits_gib:.1f} GiB. memory.loss=chunked frees most of that, and needs liger-kernel."
    if layout.offload != "none":
        yield (
            f"Nothing fits without offloading, which needs {layout.host_gib:,.0f} GiB of host memory on each node. "
            "Its time is uncalibrated."
        )
    if parts := [part for part, is_there in written.left_out.items() if is_there]:
        yield f"Warning: the settings do not build this very model. They cannot express {', or '.join(parts)}."
    if stored_as := training.details.quantization.get("quant_method"):
        if "dequantization.json" in written.files:
            yield f"The checkpoint is in {stored_as}. The plan is for 16 bits, and dequantization.json loads it so."
        elif (stored_as, job.auto_settings.method) != ("bitsandbytes", "qlora"):
            yield f"Warning: the checkpoint is in {stored_as}, and this plan cannot train that. Load a 16-bit copy."
    if written.caveat:
        yield written.caveat
    # The search favours layouts that the formulas flatter, and the intervals come from layouts that people chose.
    kind = stored.kind_of(job, training.model)
    top = calibration.top_mfu_pct
    if top and layout.mfu_pct and layout.step_s and layout.mfu_pct > _PLAUSIBLE_LEAD * top:
        yield (
            f"Warning: this step time is an extrapolation. It needs an MFU of {layout.mfu_pct:.1f}%, and no measured "
            f"run of a {kind} on {job.hardware} passed {top:g}%. At that MFU a step takes "
            f"{duration(layout.step_s * layout.mfu_pct / top)}. Time a few steps before you rely on it."
        )


def _write_settings(training: Training) -> Written:
    written = _WRITERS[training.job.memory.framework](training)
    training.folder.mkdir(exist_ok=True)
    for name, text in written.files.items():
        write_text(training.folder / name, text + "\n")
    return written


def _setting_notes(job: AutoSettingsJob, model: Architecture) -> Iterator[str]:
    if job.loss not in job.framework.losses:
        yield f"{job.memory.framework} has no setting for a {job.loss} loss, so your own code must provide it."
    if job.auto_settings.method == "qlora" and model.stacked_experts:
        yield "The experts stay in 16 bits, since bitsandbytes does not quantise the one tensor that holds them all."


def _fits(job: AutoSettingsJob, model: Architecture, overrides: dict[str, Any]) -> bool:
    for key, value in overrides.items():
        section, _, name = key.partition(".")
        job = job.changed(section, **{name: value})
    return Search(job, model, stored.calibration_for(job).coefficients).run().fitting > 0


def _remedies(job: AutoSettingsJob, model: Architecture, across_frameworks: bool = True) -> Iterator[str]:
    settings = job.auto_settings

    def helps(name: str, value: Any) -> bool:
        return _fits(job, model, {f"auto_settings.{name}": value})

    pins = settings.pin.given()
    loose = [[name] for name in pins if helps("pin", dataclasses.replace(settings.pin, **{name: None}))]
    for names in loose or ([list(pins)] if pins and helps("pin", Pin()) else []):
        yield " ".join(f"auto_settings.pin.{name}=null" for name in names)
    if job.framework.has_adapters:
        yield from _of_fine_tuning(job, model)
    if across_frameworks and not pins and not job.memory.calibration:
        yield from _of_other_frameworks(job, model)
    factors = [2**doublings for doublings in range(1, _DOUBLINGS)]
    more = [settings.devices * factor for factor in factors]
    if devices := next((count for count in more if count <= 2**20 and helps("devices", count)), None):
        yield f"auto_settings.devices={devices}"
    shorter = [settings.seq_len // factor for factor in factors]
    if seq_len := next((length for length in shorter if length >= 128 and helps("seq_len", length)), None):
        yield f"auto_settings.seq_len={seq_len}"


def _of_fine_tuning(job: AutoSettingsJob, model: Architecture) -> Iterator[str]:
    """Each change alone, or else together with a chunked loss."""
    chunked = {"memory.loss": "chunked"}
    is_chunking_enough = job.loss != "chunked" and _fits(job, model, chunked)
    if is_chunking_enough:
        yield _words(chunked)
    changes: list[dict[str, Any]] = []
    if job.memory.optimizer == "adamw" and not job.is_frozen:
        if job.memory.optimizer_step_bytes:
            changes.append({"memory.optimizer_step_bytes": 0})
        if job.memory.framework == "fsdp" and 0 in job.memory.zero:
            changes.append({"memory.optimizer": "adamw_8bit"})
    if job.memory.master_weights and not job.is_frozen and job.auto_settings.precision == "bf16":
        changes.append({"memory.master_weights": False})
    methods = ["full", "lora", "qlora"]
    changes += [{"auto_settings.method": method} for method in methods[methods.index(job.auto_settings.method) + 1 :]]
    for change in changes:
        if _fits(job, model, change):
            yield _words(change)
        elif job.loss != "chunked" and not is_chunking_enough and _fits(job, model, change | chunked):
            yield _words(change | chunked)


def _of_other_frameworks(job: AutoSettingsJob, model: Architecture) -> Iterator[str]:
    """Those of transformers' Trainer, which can shard everything, offload, or train adapters."""
    for name in ("fsdp", "deepspeed"):
        if name == job.memory.framework or job.auto_settings.precision not in FRAMEWORKS[name].precisions:
            continue
        option = yaml.safe_load((shipped("conf") / "memory" / f"{name}.yaml").read_text())
        other = dataclasses.replace(job, memory=typed.build(MemorySettings, {**option, "cap_gib": job.memory.cap_gib}))
        if _fits(other, model, {}):
            yield f"memory={name}"
        elif not job.framework.has_adapters:
            yield from (f"memory={name} {words}" for words in _of_fine_tuning(other, model))


def _words(overrides: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())
