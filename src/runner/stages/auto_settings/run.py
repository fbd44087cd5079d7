"""The auto-settings stage: plan, score a table, or calibrate on one."""

from pathlib import Path

from runner.errors import Failed
from runner.formats.files import absolute, hash_path, write_json
from runner.stages.auto_settings.calibration.runs_table import Runs, read_runs
from runner.stages.auto_settings.calibration.scoring import Predictions, Predictor, errors_of, write_predictions
from runner.stages.auto_settings.cost import coefficients
from runner.stages.auto_settings.frameworks.framework import Training
from runner.stages.auto_settings.frameworks.registry import FRAMEWORKS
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
    elif write_settings := FRAMEWORKS[job.memory.framework].write_settings:
        result.framework_settings = write_settings(_plan(job, calibration.coefficients, result, run_dir))
    else:
        # The one part of the stage that needs torch.
        from runner.stages.auto_settings.search.choose_for_torch import plan

        plan(job, calibration.coefficients, result, run_dir)
    return result


def _plan(
    job: AutoSettingsJob, fitted: coefficients.Coefficients, result: AutoSettingsResult, run_dir: Path
) -> Training:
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
    return Training(
        model=model,
        layout=conclude(job, ranked, fits, result, run_dir),
        global_batch=job.auto_settings.global_batch,
        seq_len=job.auto_settings.seq_len,
        devices_per_node=job.auto_settings.devices_per_node,
        flash_attention=job.memory.flash_attention,
        recomputes_per_stage=job.memory.recompute_count == "per_stage",
    )


def _score(runs: Runs, predictions: Predictions, result: AutoSettingsResult, run_dir: Path) -> Errors:
    write_predictions(runs, predictions, run_dir)
    result.layouts_priced, result.layouts_fitting = len(runs.rows), int(predictions["fits"].sum())
    result.errors = errors_of(runs.rows, predictions)
    result.notes += runs.notes
    return result.errors


def _calibrate(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    # scipy takes longer to import than a search takes to run.
    from runner.stages.auto_settings.calibration.fit import fit, predict_left_out

    path = absolute(job.auto_settings.runs or "")
    runs = read_runs(path, job.memory)
    predictions, how = predict_left_out(job, runs.rows)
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
    write_json(run_dir / CALIBRATION_FILE, {**stored, "coefficients": fit(job, runs.rows)})
    result.calibrated, result.calibration = True, str(run_dir / CALIBRATION_FILE)
    return result
