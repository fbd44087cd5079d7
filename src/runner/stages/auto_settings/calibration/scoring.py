"""`job=score_layouts`: predictions for a table's rows, and their errors where it has measurements."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.formats.files import csv_text, write_text
from runner.stages.auto_settings.calibration.runs_table import MEASURED, MeasuredRun, Runs
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.pricing import Prices, footprint
from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.result import PREDICTIONS_FILE, Errors
from runner.stages.auto_settings.search.layouts import Array
from runner.stages.auto_settings.settings import AutoSettingsJob

Predictions = dict[str, Array]
PREDICTED = ("fits", *MEASURED)
_MIN_TIMED_FOR_REGRET = 5


def by_model(rows: Sequence[MeasuredRun]) -> dict[Architecture, list[int]]:
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[row.model].append(index)
    return groups


def measured(rows: Sequence[MeasuredRun], column: str) -> Array:
    return np.array([row.measured.get(column, np.nan) for row in rows])


class Predictor:
    """Does the counting once, so that a fit can try many coefficients."""

    def __init__(self, job: AutoSettingsJob, rows: Sequence[MeasuredRun]) -> None:
        self._job, self._count = job, len(rows)
        self._groups = [
            (own, footprint(job, model, [rows[index].candidate for index in own]))
            for model, own in by_model(rows).items()
        ]

    def __call__(self, coefficients: Coefficients, columns: Sequence[str] = PREDICTED) -> Predictions:
        predictions = {column: np.zeros(self._count) for column in columns}
        for own, held in self._groups:
            prices = Prices(self._job, held, coefficients)
            for column in columns:
                predictions[column][own] = getattr(prices, column)
        return predictions


def write_predictions(runs: Runs, predictions: Predictions, run_dir: Path) -> None:
    rows = (
        [*row.cells, bool(predictions["fits"][index]), *(float(f"{predictions[name][index]:.6g}") for name in MEASURED)]
        for index, row in enumerate(runs.rows)
    )
    write_text(run_dir / PREDICTIONS_FILE, csv_text([[*runs.titles, *(f"pred_{name}" for name in PREDICTED)], *rows]))


def errors_of(rows: Sequence[MeasuredRun], predictions: Predictions) -> Errors:
    errors = Errors(len(rows))
    for column in MEASURED:
        off = 100 * np.abs(predictions[column] / measured(rows, column) - 1)
        if len(off := off[~np.isnan(off)]):
            median, p90, worst = map(float, np.percentile(off, [50, 90, 100]))
            errors.columns[column] = {"runs": len(off), "median_pct": median, "p90_pct": p90, "worst_pct": worst}
    verdicts = [
        (row.fitted, bool(fits)) for row, fits in zip(rows, predictions["fits"], strict=True) if row.fitted is not None
    ]
    if verdicts:
        errors.fits_right_pct = 100 * sum(truth == said for truth, said in verdicts) / len(verdicts)
    if out_of_memory := [said for truth, said in verdicts if not truth]:
        errors.oom_called_fit_pct = 100 * sum(out_of_memory) / len(out_of_memory)
    if regrets := _regrets(rows, predictions):
        errors.regret_median_pct, errors.regret_mean_pct = float(np.median(regrets)), float(np.mean(regrets))
    return errors


def _regrets(rows: Sequence[MeasuredRun], predictions: Predictions) -> list[float]:
    """For each model, device count and batch: the throughput lost by taking our choice of the runs that were tried."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        one = row.candidate
        if "step_s" in row.measured or row.fitted is False:
            devices, batch = one.dp * one.tp * one.cp * len(one.split), one.dp * one.mbs * one.microbatches
            groups[row.model, one.seq_len, devices, batch].append(index)
    regrets = []
    for members in groups.values():
        times = {index: rows[index].measured["step_s"] for index in members if rows[index].measured}
        if len(times) >= _MIN_TIMED_FOR_REGRET:
            fitting = [index for index in members if predictions["fits"][index]]
            chosen = min(fitting, key=lambda index: predictions["step_s"][index], default=-1)
            regrets.append(100 * (1 - min(times.values()) / times[chosen]) if chosen in times else 100.0)
    return regrets
