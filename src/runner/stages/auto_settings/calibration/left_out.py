"""Judging a fit on runs that it did not see."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.errors import Refused
from runner.process import events
from runner.stages.auto_settings.calibration import ranges
from runner.stages.auto_settings.calibration.fit import fit, is_evidence
from runner.stages.auto_settings.calibration.runs_table import MeasuredRun
from runner.stages.auto_settings.calibration.scoring import (
    PREDICTED,
    RANGE_OF,
    Predictions,
    Predictor,
    measured,
    with_ranges,
)
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.settings import AutoSettingsJob

_MAX_FOLDS = 8


class LeftOut(NamedTuple):
    # Each run's range comes from the errors of the other folds, so it has not seen that run's error either.
    predictions: Predictions
    # From the errors of all runs.
    ranges: ranges.Ranges
    how: str


def predict_left_out(
    job: AutoSettingsJob, rows: Sequence[MeasuredRun], memory_start: Coefficients | None = None
) -> LeftOut:
    folds, how = _folds(rows)
    predictions = {column: np.zeros(len(rows)) for column in PREDICTED}
    task = events.Task("fitting with runs left out", len(folds))
    for fold in folds:
        left_out = set(fold)
        fitted = fit(job, [row for index, row in enumerate(rows) if index not in left_out], memory_start)
        for column, predicted in Predictor([rows[index] for index in fold])(fitted.of).items():
            predictions[column][fold] = predicted
        task.advance()

    factors: list[dict[str, float]] = [{}] * len(rows)
    for fold in folds:
        of_others = _ranges(rows, predictions, without=fold)
        for index in fold:
            kinds = ranges.kinds_of(rows[index].job.hardware, rows[index].model)
            factors[index] = {figure: ranges.factor(of_others, figure, kinds) for figure in ranges.FIGURES}
    note = f"Each run was predicted by a fit without {how}."
    return LeftOut(with_ranges(predictions, factors), _ranges(rows, predictions, without=[]), note)


def _folds(rows: Sequence[MeasuredRun]) -> tuple[list[list[int]], str]:
    telling = [index for index, row in enumerate(rows) if is_evidence(row)]
    if len(telling) < 2:
        raise Refused(
            "calibrating needs two or more runs with allocated_gib, reserved_gib, stage0_reserved_gib, step_s or status"
        )
    by_model = defaultdict(list)
    for index, row in enumerate(rows):
        by_model[row.model].append(index)
    # Where some runs have figures, these must be spread over the folds.
    telling = [index for index in telling if rows[index].measured] or telling
    if len({rows[index].model for index in telling}) > 1:
        groups, how = list(by_model.values()), "its model"
    else:
        others = sorted(set(range(len(rows))) - set(telling))
        groups, how = [[index] for index in (*telling, *others)], "it (other runs of its model stayed in)"
    starts = range(min(len(groups), _MAX_FOLDS))
    return [[index for group in groups[start::_MAX_FOLDS] for index in group] for start in starts], how


def _ranges(rows: Sequence[MeasuredRun], predictions: Predictions, without: list[int]) -> ranges.Ranges:
    kinds = [ranges.kinds_of(row.job.hardware, row.model) for row in rows]
    found = {}
    for figure in ranges.FIGURES:
        columns = [column for column, its_figure in RANGE_OF.items() if its_figure == figure]
        ratios = np.array([predictions[column] / measured(rows, column) for column in columns])
        ratios[:, without] = np.nan
        if factors := ranges.from_errors(ratios.ravel(), kinds * len(columns)):
            found[figure] = factors
    return found
