"""`job=score_layouts` and `job=calibrate`."""

from pathlib import Path
from typing import Any

from runner.errors import Failed
from runner.formats.files import absolute, hash_path, write_json
from runner.stages.auto_settings.calibration import stored
from runner.stages.auto_settings.calibration.runs_table import Runs, read_runs
from runner.stages.auto_settings.calibration.scoring import Predictions, errors_of, predict, write_predictions
from runner.stages.auto_settings.result import CALIBRATION_FILE, AutoSettingsResult, Errors
from runner.stages.auto_settings.settings import AutoSettingsJob

_USELESS_ERROR_PCT = 75
_FIRST_STEP_NOTE = (
    "Allocated memory is predicted as it is logged: mostly for the first step, before the optimizer has its moments. "
    "Reserved memory, and the verdict on fitting, are for the later steps."
)
_UPCAST_NOTE = (
    "Sharded runs without master weights are priced between 16 bits and float32, since accelerate upcasts FSDP's "
    "weights under mixed precision, and a table does not say whether it did."
)


def score(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    runs = read_runs(absolute(job.auto_settings.runs or ""), job)
    jobs = {id(row.job): row.job for row in runs.rows}
    stored.check_own_calibration(list(jobs.values()))
    calibrations = {key: stored.calibration_for(row_job) for key, row_job in jobs.items()}
    result = _empty_result(runs, list(dict.fromkeys(note for one in calibrations.values() for note in one.notes)))
    result.calibrated = all(one.calibrated for one in calibrations.values())
    _report(runs, predict(runs.rows, lambda row_job: calibrations[id(row_job)]), result, run_dir)
    return result


def calibrate(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    path = absolute(job.auto_settings.runs or "")
    return calibrate_on(job, read_runs(path, job), {"table": path.name, "table_sha256": hash_path(path)}, run_dir)


def calibrate_on(
    job: AutoSettingsJob, runs: Runs, more: dict[str, Any], run_dir: Path, known: dict[str, float] | None = None
) -> AutoSettingsResult:
    """`more` is stored in the file too. `known` has coefficients of time that were measured directly."""
    # scipy takes longer to import than a search takes to run.
    from runner.stages.auto_settings.calibration.fit import MEMORY_COLUMNS, fit, predict_left_out

    # `ok` and `oom` alone cannot tell the coefficients apart, so they only move those that are shipped.
    shipped, memory_start = stored.shipped_calibration(job), None
    if shipped and not any(row.measured.keys() & MEMORY_COLUMNS.keys() for row in runs.rows):
        memory_start = shipped.coefficients.get("memory")
    left_out = predict_left_out(job, runs.rows, memory_start)
    result = _empty_result(runs, [left_out.how])
    for column, off in _report(runs, left_out.predictions, result, run_dir).columns.items():
        if off["median_pct"] > _USELESS_ERROR_PCT:
            problem = f"the fit is {off['median_pct']:.0f}% off in {column}, so none is written"
            raise Failed(f"{problem}; check that column's unit, the device and the framework", result)
    fitted = fit(job, runs.rows, memory_start)
    for device in fitted.devices.values():
        device.time.update(known or {})
    write_json(run_dir / CALIBRATION_FILE, stored.as_stored(job.memory.framework, fitted, left_out.ranges, more))
    result.calibrated, result.calibration = True, str(run_dir / CALIBRATION_FILE)
    return result


def _empty_result(runs: Runs, notes: list[str]) -> AutoSettingsResult:
    """With several devices, the cap that it reports is the first row's."""
    first = runs.rows[0].job
    if first.framework.logs_first_step:
        notes.append(_FIRST_STEP_NOTE)
    for row in runs.rows:
        job = row.job
        if job.framework.is_eager and not (job.memory.master_weights or job.is_frozen) and row.candidate.zero >= 2:
            notes.append(_UPCAST_NOTE)
            break
    return AutoSettingsResult(False, first.cap_gib, first.limit_gib, notes=notes)


def _report(runs: Runs, predictions: Predictions, result: AutoSettingsResult, run_dir: Path) -> Errors:
    write_predictions(runs, predictions, run_dir)
    result.layouts_priced = len(runs.rows)
    result.layouts_fitting = int(predictions["fits"].sum())
    result.errors = errors_of(runs.rows, predictions)
    result.notes += runs.notes
    return result.errors
