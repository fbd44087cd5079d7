"""`job=auto_settings`: find the fastest layout that fits, and write its settings.

Where nothing fits, or nothing is sure to, it offers remedies: overrides that a new search has checked.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from runner.display.numbers import duration
from runner.formats.files import write_text
from runner.stages.auto_settings.calibration.stored import Calibration, calibration_for, training_kind
from runner.stages.auto_settings.result import SAFE_SETTINGS_FOLDER, SETTINGS_FOLDER, AutoSettingsResult
from runner.stages.auto_settings.search.ranking import Search, add_ranges_and_cost, conclude, no_layout
from runner.stages.auto_settings.settings import AutoSettingsJob, Pin
from runner.stages.auto_settings.writers.registry import WRITERS
from runner.stages.auto_settings.writers.writer import Training
from runner.workload.model.architecture import Architecture, details_of
from runner.workload.model.reading import architecture_of, position_notes
from runner.workload.transformer_config import read_config

# The share of the memory from which the logits are worth a word.
_MANY_LOGITS = 0.25
# A searched layout may well beat the measured ones by this much.
_PLAUSIBLE_LEAD = 1.1
Fits = Callable[[AutoSettingsJob], bool]
_DOUBLINGS = 10


def plan(job: AutoSettingsJob, calibration: Calibration, result: AutoSettingsResult, run_dir: Path) -> None:
    config = read_config(job.model)
    # The frameworks with adapters are those that train transformers' own modules.
    model, notes = architecture_of(config, with_modules=job.framework.has_adapters)
    result.parameters = model.parameters
    result.notes += [*notes, *position_notes(config, job.auto_settings.seq_len), *_setting_notes(job, model)]
    search = Search(job, model, calibration.coefficients).run()
    if not search.candidates:
        raise no_layout(job, model)
    ranking, factors = search.ranking(), calibration.range_factors(model)
    add_ranges_and_cost(job, ranking.layouts, factors)

    def fits(changed: AutoSettingsJob) -> bool:
        return Search(changed, model, calibration_for(changed).coefficients).run().fitting > 0

    best = conclude(job, ranking, _remedies(job, fits), result, run_dir)
    training = Training(job, model, details_of(config), best, run_dir / SETTINGS_FOLDER)
    result.framework_settings = _write_settings(training)
    if (best.reserved_high_gib or 0) > job.cap_gib:
        # With this margin, a layout fits only if its whole range does. It may recompute more for that.
        careful_job = job.changed("memory", margin=1 - 1 / factors["reserved_gib"])
        careful = Search(careful_job, model, calibration.coefficients)
        careful.add(search.best(search.fitting))
        if careful.fitting:
            safe = careful.ranking(rows=1)
            add_ranges_and_cost(job, safe.layouts, factors)
            result.safe = safe.layouts[0]
            result.safe_stages = safe.stages
            result.safe_time = safe.time
            training = dataclasses.replace(training, layout=result.safe, folder=run_dir / SAFE_SETTINGS_FOLDER)
            result.safe_settings = _write_settings(training)
        else:
            enough = math.ceil(100 * (best.reserved_high_gib or 0)) / 100
            result.remedies = [*_remedies(careful_job, fits), f"memory.cap_gib={enough:g}"]
    result.notes += _layout_notes(training, result.safe_stages or result.stages)
    result.notes += _extrapolation_notes(training, calibration)


def _extrapolation_notes(training: Training, calibration: Calibration) -> Iterator[str]:
    """The search favours layouts that the formulas flatter, and the intervals come from layouts that people chose."""
    job, layout = training.job, training.layout
    kind = training_kind(job, training.model)
    top = calibration.top_mfu_pct.get(kind)
    if top and layout.mfu_pct and layout.step_s and layout.mfu_pct > _PLAUSIBLE_LEAD * top:
        yield (
            f"Warning: this step time is an extrapolation. It needs an MFU of {layout.mfu_pct:.1f}%, and no measured "
            f"run of a {kind} on {job.hardware} passed {top:g}%. At that MFU a step takes "
            f"{duration(layout.step_s * layout.mfu_pct / top)}. Time a few steps before you rely on it."
        )


def _layout_notes(training: Training, stages: list[dict[str, float]]) -> Iterator[str]:
    job, layout = training.job, training.layout
    logits_gib = max(stage["logits_gib"] for stage in stages)
    if "chunked" in job.framework.losses and job.loss != "chunked" and logits_gib > _MANY_LOGITS * layout.reserved_gib:
        yield f"The logits take {logits_gib:.1f} GiB. memory.loss=chunked frees most of that, and needs liger-kernel."
    if layout.offload != "none":
        yield (
            f"Nothing fits without offloading, which needs {layout.host_gib:,.0f} GiB of host memory on each node. "
            "Its time is uncalibrated."
        )
    writer = WRITERS[job.framework.name]
    if parts := writer.left_out(training):
        yield f"Warning: the settings do not build this very model. They cannot express {', or '.join(parts)}."
    if writer.caveat:
        yield writer.caveat


def _write_settings(training: Training) -> str:
    """Returns the text of the main file."""
    files = WRITERS[training.job.framework.name].write_settings(training)
    training.folder.mkdir(exist_ok=True)
    for name, text in files.items():
        write_text(training.folder / name, text + "\n")
    return next(iter(files.values()))


def _setting_notes(job: AutoSettingsJob, model: Architecture) -> Iterator[str]:
    if job.loss not in job.framework.losses:
        yield f"{job.memory.framework} has no setting for a {job.loss} loss, so your own code must provide it."
    if job.auto_settings.method == "qlora" and model.stacked_experts:
        yield "The experts stay in 16 bits, since bitsandbytes does not quantise the one tensor that holds them all."


def _remedies(job: AutoSettingsJob, fits: Fits) -> Iterator[str]:
    settings = job.auto_settings

    def helps(**changes: object) -> bool:
        return fits(job.changed("auto_settings", **changes))

    pins = settings.pin.given()
    loose = [[name] for name in pins if helps(pin=dataclasses.replace(settings.pin, **{name: None}))]
    for names in loose or ([list(pins)] if pins and helps(pin=Pin()) else []):
        yield " ".join(f"auto_settings.pin.{name}=null" for name in names)
    yield from _of_fine_tuning(job, fits)
    more = (
        settings.devices << doublings for doublings in range(1, _DOUBLINGS) if settings.devices << doublings <= 2**20
    )
    if devices := next((count for count in more if helps(devices=count)), None):
        yield f"auto_settings.devices={devices}"
    shorter = (settings.seq_len >> halvings for halvings in range(1, _DOUBLINGS) if settings.seq_len >> halvings >= 128)
    if seq_len := next((length for length in shorter if helps(seq_len=length)), None):
        yield f"auto_settings.seq_len={seq_len}"


def _of_fine_tuning(job: AutoSettingsJob, fits: Fits) -> Iterator[str]:
    """Each change alone, or else together with a chunked loss."""
    if not job.framework.has_adapters:
        return

    def helps(overrides: dict[str, Any]) -> bool:
        changed = job
        for key, value in overrides.items():
            section, _, name = key.partition(".")
            changed = changed.changed(section, **{name: value})
        return fits(changed)

    chunked = {"memory.loss": "chunked"}
    is_chunking_enough = job.loss != "chunked" and helps(chunked)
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
        if helps(change):
            yield _words(change)
        elif job.loss != "chunked" and not is_chunking_enough and helps(change | chunked):
            yield _words(change | chunked)


def _words(overrides: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in overrides.items())
