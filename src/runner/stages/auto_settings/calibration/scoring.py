"""`job=score_layouts`: predictions for a table's rows, and their errors where it has measurements."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from runner.formats.files import absolute, csv_text, write_text
from runner.stages.auto_settings.calibration.runs_table import MEASURED, MeasuredRun, Runs, read_runs
from runner.stages.auto_settings.calibration.stored import Calibration, calibration_for, check_own_calibration
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import Footprint
from runner.stages.auto_settings.cost.pricing import Prices
from runner.stages.auto_settings.layouts import Array
from runner.stages.auto_settings.result import PREDICTIONS_FILE, AutoSettingsResult, Errors, bound_names
from runner.stages.auto_settings.settings import AutoSettingsJob

Predictions = dict[str, Array]
PREDICTED = ("fits", *MEASURED)
# The figure whose range each measured column takes.
RANGE_OF = {column: column.removeprefix("stage0_") for column in MEASURED}
_MIN_TIMED_FOR_REGRET = 5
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
    check_own_calibration(list(jobs.values()))
    calibrations = {key: calibration_for(row_job) for key, row_job in jobs.items()}
    notes = list(dict.fromkeys(note for one in calibrations.values() for note in one.notes))
    result = result_of(runs, predict(runs.rows, lambda row_job: calibrations[id(row_job)]), notes, run_dir)
    result.calibrated = all(one.calibrated for one in calibrations.values())
    return result


def result_of(runs: Runs, predictions: Predictions, notes: list[str], run_dir: Path) -> AutoSettingsResult:
    """Also writes the predictions. With several devices, the cap that it reports is the first row's."""
    _write_predictions(runs, predictions, run_dir)
    first = runs.rows[0].job
    if first.framework.logs_first_step:
        notes.append(_FIRST_STEP_NOTE)
    sharded = [row.job for row in runs.rows if row.candidate.zero >= 2]
    if first.framework.is_eager and any(not job.memory.master_weights and not job.is_frozen for job in sharded):
        notes.append(_UPCAST_NOTE)
    result = AutoSettingsResult(False, first.cap_gib, first.limit_gib, notes=notes + runs.notes)
    result.layouts_priced = len(runs.rows)
    result.layouts_fitting = int(predictions["fits"].sum())
    result.errors = errors_of(runs.rows, predictions)
    return result


def measured(rows: Sequence[MeasuredRun], column: str) -> Array:
    return np.array([row.measured.get(column, np.nan) for row in rows])


class Predictor:
    """Does the counting once, so that a fit can try many coefficients."""

    def __init__(self, rows: Sequence[MeasuredRun]) -> None:
        groups = defaultdict(list)
        for index, row in enumerate(rows):
            groups[id(row.job), row.model].append(index)
        self._count = len(rows)
        self._groups = []
        for (_, model), indices in groups.items():
            held = Footprint(rows[indices[0]].job, model, [rows[index].candidate for index in indices])
            self._groups.append((indices, held))

    def __call__(
        self,
        coefficients_of: Callable[[AutoSettingsJob], Coefficients],
        columns: Sequence[str] = PREDICTED,
        tries: int | None = None,
    ) -> Predictions:
        """With `tries`, each coefficient is a column of so many values, and each prediction gets as many rows."""
        predictions = {column: np.zeros(self._count if tries is None else (tries, self._count)) for column in columns}
        for indices, held in self._groups:
            prices = Prices(held, coefficients_of(held.job))
            for column in columns:
                predictions[column][..., indices] = getattr(prices, column)
        return predictions


def predict(rows: Sequence[MeasuredRun], calibration_of: Callable[[AutoSettingsJob], Calibration]) -> Predictions:
    """With their ranges."""
    predictions = Predictor(rows)(lambda job: calibration_of(job).coefficients)
    return with_ranges(predictions, [calibration_of(row.job).range_factors(row.model) for row in rows])


def with_ranges(predictions: Predictions, factors: Sequence[dict[str, float]]) -> Predictions:
    bounds = {}
    for column, figure in RANGE_OF.items():
        low, high = bound_names(column)
        factor = np.array([of_row[figure] for of_row in factors])
        bounds.update({low: predictions[column] / factor, high: predictions[column] * factor})
    return {**predictions, **bounds}


def _write_predictions(runs: Runs, predictions: Predictions, run_dir: Path) -> None:
    numbers = [*MEASURED, *(name for column in MEASURED for name in bound_names(column))]
    table: list[list[object]] = [[*runs.titles, *(f"pred_{name}" for name in ("fits", *numbers, "note"))]]
    index = 0
    for cells, problem in runs.lines:
        if problem:
            table.append([*cells, *[""] * (1 + len(numbers)), problem])
        else:
            figures = [float(f"{predictions[name][index]:.6g}") for name in numbers]
            table.append([*cells, bool(predictions["fits"][index]), *figures, ""])
            index += 1
    write_text(run_dir / PREDICTIONS_FILE, csv_text(table))


def errors_of(rows: Sequence[MeasuredRun], predictions: Predictions) -> Errors:
    errors = Errors(len(rows))
    for column in MEASURED:
        truth = measured(rows, column)
        if (known := ~np.isnan(truth)).any():
            off = 100 * np.abs(predictions[column] / truth - 1)[known]
            median, p90, worst = map(float, np.percentile(off, [50, 90, 100]))
            low, high = (predictions[name] for name in bound_names(column))
            errors.columns[column] = {
                "runs": len(off),
                "median_pct": median,
                "p90_pct": p90,
                "worst_pct": worst,
                "in_range_pct": 100 * float(((low <= truth) & (truth <= high))[known].mean()),
            }
    said_to_fit = map(bool, predictions["fits"])
    verdicts = [(row.fitted, said) for row, said in zip(rows, said_to_fit, strict=True) if row.fitted is not None]
    if verdicts:
        errors.fits_right_pct = 100 * sum(truth == said for truth, said in verdicts) / len(verdicts)
    if out_of_memory := [said for truth, said in verdicts if not truth]:
        errors.oom_called_fit_pct = 100 * sum(out_of_memory) / len(out_of_memory)
    if ran := [said for truth, said in verdicts if truth]:
        errors.fit_called_oom_pct = 100 * (1 - sum(ran) / len(ran))
    if regrets := _regrets(rows, predictions):
        errors.regret_median_pct = float(np.median(regrets))
        errors.regret_mean_pct = float(np.mean(regrets))
    return errors


def _regrets(rows: Sequence[MeasuredRun], predictions: Predictions) -> list[float]:
    """For each model, device count and batch: the throughput lost by taking our choice of the runs that were tried."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        one = row.candidate
        if "step_s" in row.measured or row.fitted is False:
            devices = one.dp * one.tp * one.cp * len(one.split)
            batch = one.dp * one.mbs * one.microbatches
            groups[id(row.job), row.model, one.seq_len, devices, batch].append(index)
    regrets = []
    for members in groups.values():
        times = {index: rows[index].measured["step_s"] for index in members if rows[index].measured}
        if len(times) >= _MIN_TIMED_FOR_REGRET:
            fitting = [index for index in members if predictions["fits"][index]]
            chosen = min(fitting, key=lambda index: predictions["step_s"][index], default=-1)
            regrets.append(100 * (1 - min(times.values()) / times[chosen]) if chosen in times else 100.0)
    return regrets
