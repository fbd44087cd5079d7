"""The auto-settings stage: plan, score a table, or calibrate on one."""

import importlib
from pathlib import Path

from runner.errors import Failed
from runner.formats.files import absolute, hash_path, write_json
from runner.stages.auto_settings.calibration.runs_table import Runs, read_runs
from runner.stages.auto_settings.calibration.scoring import Predictions, Predictor, errors_of, write_predictions
from runner.stages.auto_settings.cost import coefficients
from runner.stages.auto_settings.frameworks.framework_settings import framework_settings
from runner.stages.auto_settings.model.families import architecture_of
from runner.stages.auto_settings.result import CALIBRATION_FILE, AutoSettingsResult, Errors
from runner.stages.auto_settings.search.choose import conclude, no_layout, rank_by_formulas
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.transformer_config import read_config

_USELESS_ERROR_PCT = 75


def run(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    if job.auto_settings.task == "calibrate":
        return _calibrate(job, run_dir)
    calibration = coefficients.calibration_for(job)
    result = AutoSettingsResult(calibration.calibrated, job.cap_gib, job.limit_gib, notes=calibration.notes)
    if job.auto_settings.task == "score":
        runs = read_runs(absolute(job.auto_settings.runs or ""), job.memory)
        _score(runs, Predictor(job, runs.rows)(calibration.coefficients), result, run_dir)
    elif job.memory.framework == "torch":
        # The one part of the stage that needs torch.
        importlib.import_module("runner.stages.auto_settings.search.choose_for_torch").plan(
            job, calibration.coefficients, result, run_dir
        )
    else:
        _plan(job, calibration.coefficients, result, run_dir)
    return result


def _plan(job: AutoSettingsJob, fitted: coefficients.Coefficients, result: AutoSettingsResult, run_dir: Path) -> None:
    config = read_config(job.model)
    model = architecture_of(config)
    result.parameters = model.parameters
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if isinstance(window, int) and window < job.auto_settings.seq_len:
        result.notes.append("Sliding-window attention is priced as full attention, so the step may be quicker.")

    def fits(changed: AutoSettingsJob) -> bool:
        ranking = rank_by_formulas(changed, model, fitted, rows=1)
        return bool(ranking and ranking.fitting)

    if not (ranked := rank_by_formulas(job, model, fitted)):
        raise no_layout(job, model)
    best = conclude(job, ranked, fits, result, run_dir)
    result.framework_settings = framework_settings(job, model, best)


def _score(runs: Runs, predictions: Predictions, result: AutoSettingsResult, run_dir: Path) -> Errors:
    write_predictions(runs, predictions, run_dir)
    result.layouts_priced, result.layouts_fitting = len(runs.rows), int(predictions["fits"].sum())
    result.errors = errors_of(runs.rows, predictions)
    result.notes += runs.notes
    return result.errors


def _calibrate(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    # scipy takes longer to import than a search takes to run.
    calibrating = importlib.import_module("runner.stages.auto_settings.calibration.fit")
    path = absolute(job.auto_settings.runs or "")
    runs = read_runs(path, job.memory)
    predictions, how = calibrating.predict_left_out(job, runs.rows)
    result = AutoSettingsResult(False, job.cap_gib, job.limit_gib, notes=[how])
    for column, off in _score(runs, predictions, result, run_dir).columns.items():
        if off["median_pct"] > _USELESS_ERROR_PCT:
            problem = f"the fit is {off['median_pct']:.0f}% off in {column}, so none is written"
            raise Failed(f"{problem}; check that column's unit, the device and the framework", result)
    stored: dict[str, object] = {
        "format": coefficients.FORMAT,
        "framework": job.memory.framework,
        "device": job.hardware,
    }
    stored.update(runs=sum(bool(row.measured) for row in runs.rows), table=path.name, table_sha256=hash_path(path))
    write_json(run_dir / CALIBRATION_FILE, {**stored, "coefficients": calibrating.fit(job, runs.rows)})
    result.calibrated, result.calibration = True, str(run_dir / CALIBRATION_FILE)
    return result
