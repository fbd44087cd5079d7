"""`job=calibrate`: fitting the coefficients to measured runs, and judging the fit on runs that it did not see."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from runner.errors import Refused
from runner.process import events
from runner.stages.auto_settings.calibration.runs_table import MeasuredRun
from runner.stages.auto_settings.calibration.scoring import PREDICTED, Predictions, Predictor, by_model, measured
from runner.stages.auto_settings.cost.coefficients import Coefficients, Prior, assumed, priors
from runner.stages.auto_settings.search.layouts import Array
from runner.stages.auto_settings.settings import AutoSettingsJob

# For each group of coefficients: the columns that it explains, and the relative error that is usual in each.
_COLUMNS = {
    "memory": {"allocated_gib": 0.01, "reserved_gib": 0.03, "stage0_reserved_gib": 0.1},
    "time": {"step_s": 0.08},
}
_MAX_FOLDS = 8
# Runs of one sweep share their errors, so however many there are, they count for no more than this against the priors.
_INDEPENDENT_RUNS = 100


def fit(job: AutoSettingsJob, rows: Sequence[MeasuredRun]) -> dict[str, Coefficients]:
    """Each group that the rows measure."""
    fitted = {}
    for group, columns in _COLUMNS.items():
        if telling := [row for row in rows if row.measured.keys() & columns.keys()]:
            fitted[group] = _fit_group(job, telling, columns, priors(job.memory)[group])
    return fitted


def _fit_group(
    job: AutoSettingsJob, rows: Sequence[MeasuredRun], columns: dict[str, float], group: dict[str, Prior]
) -> Coefficients:
    """Fits in log space, so errors are relative and coefficients positive. Priors decide where the data does not."""
    predict, start = Predictor(job, rows), assumed(job.memory)
    truth = {column: np.log(measured(rows, column)) for column in columns}
    centre, spread, most = np.log(np.array(list(group.values()))).T

    def residuals(logs: Array) -> Array:
        predicted = predict({**start, **dict(zip(group, np.exp(logs), strict=True))}, list(columns))
        off = np.concatenate([(np.log(predicted[column]) - truth[column]) / usual for column, usual in columns.items()])
        off = off[~np.isnan(off)]
        # Cauchy loss: outliers get less weight, since some runs are spoilt by a slow node or a retry.
        pull = np.sign(off) * np.sqrt(4 * np.log1p(off**2 / 4)) * min(1, _INDEPENDENT_RUNS / len(rows)) ** 0.5
        return np.concatenate([pull, (logs - centre) / spread])

    solution = least_squares(residuals, centre, bounds=(-np.inf, most), xtol=1e-6, ftol=1e-7)
    return {name: float(f"{value:.4g}") for name, value in zip(group, np.exp(solution.x), strict=True)}


def predict_left_out(job: AutoSettingsJob, rows: Sequence[MeasuredRun]) -> tuple[Predictions, str]:
    """Each row's prediction by a fit that did not see it, and how the rows were left out."""
    with_figures = [index for index, row in enumerate(rows) if row.measured]
    if len(with_figures) < 2:
        raise Refused(
            "calibrating needs two or more runs with allocated_gib, reserved_gib, stage0_reserved_gib or step_s"
        )
    if len({rows[index].model for index in with_figures}) > 1:
        groups, how = list(by_model(rows).values()), "its model"
    else:
        others = sorted(set(range(len(rows))) - set(with_figures))
        groups, how = [[index] for index in (*with_figures, *others)], "it (other runs of its model stayed in)"
    folds = [
        [index for group in groups[start::_MAX_FOLDS] for index in group]
        for start in range(min(len(groups), _MAX_FOLDS))
    ]
    predictions = {column: np.zeros(len(rows)) for column in PREDICTED}
    task = events.Task("fitting with runs left out", len(folds))
    for fold in folds:
        left_out = set(fold)
        coefficients = assumed(job.memory)
        for values in fit(job, [row for index, row in enumerate(rows) if index not in left_out]).values():
            coefficients.update(values)
        for column, predicted in Predictor(job, [rows[index] for index in fold])(coefficients).items():
            predictions[column][fold] = predicted
        task.advance()
    return predictions, f"Each run was predicted by a fit without {how}."
