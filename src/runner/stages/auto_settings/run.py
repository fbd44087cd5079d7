"""The auto-settings stage: plan, score a table, calibrate on one, or measure the local device."""

from pathlib import Path

from runner.stages.auto_settings.calibration import scoring, stored
from runner.stages.auto_settings.result import AutoSettingsResult
from runner.stages.auto_settings.search import plan
from runner.stages.auto_settings.settings import AutoSettingsJob


def run(job: AutoSettingsJob, run_dir: Path) -> AutoSettingsResult:
    # Only the parts that need torch or scipy import them, since that takes longer than a search.
    if job.auto_settings.task == "measure":
        from runner.stages.auto_settings.measuring import measure

        return measure(job, run_dir)
    if job.auto_settings.task == "calibrate":
        from runner.stages.auto_settings.calibration.fit import calibrate

        return calibrate(job, run_dir)
    if job.auto_settings.task == "score":
        return scoring.score(job, run_dir)

    job, called = stored.with_local_device(job)
    job.check_device(called)
    stored.check_own_calibration([job])
    calibration = stored.calibration_for(job)
    result = AutoSettingsResult(calibration.calibrated, job.cap_gib, job.limit_gib, notes=list(calibration.notes))
    if job.framework.is_measured:
        from runner.stages.auto_settings.search import choose_for_torch

        choose_for_torch.plan(job, calibration, result, run_dir)
    else:
        plan.plan(job, calibration, result, run_dir)
    return result
