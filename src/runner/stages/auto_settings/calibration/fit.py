"""`job=calibrate`: fitting the coefficients to measured runs, and judging a fit on runs that it did not see.

Each device's speed may differ from what the devices have in common.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from runner.errors import Failed, Refused
from runner.formats.files import write_json
from runner.process import events
from runner.stages.auto_settings.calibration import scoring, stored
from runner.stages.auto_settings.calibration.scoring import MeasuredRun, Predictions, Predictor, Runs, measured
from runner.stages.auto_settings.calibration.stored import DeviceFit, Fit, kind_of
from runner.stages.auto_settings.cost.coefficients import Coefficients, Prior, assumed, priors
from runner.stages.auto_settings.cost.pricing import mfu_pct
from runner.stages.auto_settings.layouts import Array
from runner.stages.auto_settings.result import CALIBRATION_FILE, AutoSettingsResult
from runner.stages.auto_settings.settings import AutoSettingsJob

# For each group of coefficients: the columns that it explains, and the relative error that is usual in each.
_MEMORY_COLUMNS = {"allocated_gib": 0.01, "reserved_gib": 0.03, "stage0_reserved_gib": 0.1}
_TIME_COLUMNS = {"step_s": 0.08, "tpot_ms": 0.06, "ttft_ms": 0.25, "output_tok_s": 0.12}
# A run that is on the wrong side of the limit, or nearer to it than the clearance, counts as an error of this scale.
_VERDICT_ERROR = 0.05
_CLEARANCE = 0.02
# One device's runs share their errors, so however many there are, they count for no more than this against the priors.
_INDEPENDENT_RUNS = 100
# A server is measured under many loads, so its runs have even more in common.
_INDEPENDENT_SERVING_RUNS = 15
# How far one device strays from the others, as a share of each prior's own spread.
_DEVICE_SPREAD = 0.8
_STEP = 1e-5
_MAX_FOLDS = 8
_MAX_SERVING_FOLDS = 12
_USELESS_ERROR_PCT = 75
# A range holds this share of the runs, and is taken from no fewer than so many.
_COVERED = 0.8
_FEWEST_RUNS = 5


def calibrate_on(
    job: AutoSettingsJob, runs: Runs, more: dict[str, Any], run_dir: Path, known: dict[str, float] | None = None
) -> AutoSettingsResult:
    """`more` is stored in the file too. `known` has coefficients of time that were measured directly."""
    groups = priors(job)
    # `ok` and `oom` alone cannot tell the coefficients apart, so they only move those that are shipped.
    # So does a table of serving runs, which seldom has all engines and kinds of model.
    shipped = stored.shipped_calibration(job)
    if shipped and not any(row.measured.keys() & _MEMORY_COLUMNS.keys() for row in runs.rows):
        start = shipped.of(job)
        moved = groups["time" if job.is_serving else "memory"]
        for name, prior in moved.items():
            moved[name] = prior._replace(value=min(start[name], prior.most))
    predictions, note = predict_left_out(groups, runs.rows)
    result = scoring.result_of(runs, predictions, [note], run_dir)
    assert result.errors
    for column, off in result.errors.columns.items():
        if off["median_pct"] > _USELESS_ERROR_PCT:
            problem = f"the fit is {off['median_pct']:.0f}% off in {column}, so none is written"
            raise Failed(f"{problem}; check that column's unit, the device and the framework", result)
    fitted = fit(groups, runs.rows)
    for device in fitted.devices.values():
        device.time.update(known or {})
    ranges = ranges_of(runs.rows, predictions)
    write_json(run_dir / CALIBRATION_FILE, stored.as_stored(job.software, fitted, ranges, more))
    result.calibrated, result.calibration = True, str(run_dir / CALIBRATION_FILE)
    return result


def fit(groups: dict[str, dict[str, Prior]], rows: Sequence[MeasuredRun]) -> Fit:
    coefficients = {}
    with_memory = [row for row in rows if row.measured.keys() & _MEMORY_COLUMNS.keys()]
    telling = [row for row in rows if row.fitted is not None or row.measured.keys() & _MEMORY_COLUMNS.keys()]
    if telling and "memory" in groups:
        coefficients["memory"], _ = _Problem(telling, _MEMORY_COLUMNS, groups["memory"], devices=[]).solve()
    timed = [row for row in rows if row.measured.keys() & _TIME_COLUMNS.keys()]
    names = sorted({row.job.hardware for row in timed})
    by_device: dict[str, Coefficients] = {}
    if timed:
        columns = {name: usual for name, usual in _TIME_COLUMNS.items() if any(name in row.measured for row in timed)}
        problem = _Problem(timed, columns, groups["time"], names if len(names) > 1 else [])
        coefficients["time"], by_device = problem.solve()
    counts = Counter(row.job.hardware for row in rows if row.measured or row.fitted is not None)
    common = coefficients.get("time", {})
    devices = {}
    for name, runs in counts.most_common():
        families = {stored.family_of(row.model) for row in timed if row.job.hardware == name}
        devices[name] = DeviceFit(runs, by_device.get(name, common), families=sorted(families))
    for row in timed:
        top = devices[row.job.hardware].top_mfu_pct
        kind = kind_of(row.job, row.model)
        # For serving, this only lists the kinds.
        reached = 0 if row.job.is_serving else mfu_pct(row.job, row.model, row.candidate, row.measured["step_s"])
        top[kind] = max(top.get(kind, 0), float(f"{reached:.3g}"))
    return Fit(coefficients, devices, len(with_memory or telling))


class _Problem:
    """In log space, so errors are relative and coefficients positive. Priors decide where the data does not.

    The unknowns are the common coefficients, and then each device's distance from them.
    """

    def __init__(
        self, rows: Sequence[MeasuredRun], columns: dict[str, float], group: dict[str, Prior], devices: list[str]
    ) -> None:
        self._columns, self._names, self._devices = columns, list(group), devices
        self._predict = Predictor(rows)
        self._truth = {column: np.log(measured(rows, column)) for column in columns}
        centre, spread, self._most = np.log(np.array(list(group.values()))).T
        self._limit = np.log([row.job.limit_gib for row in rows])
        # +1 where reserving too much is the error, -1 where too little is.
        sides = {True: 1.0, False: -1.0, None: np.nan}
        self._side = np.array([sides[row.fitted] if "reserved_gib" in columns else np.nan for row in rows])
        self._known = ~np.isnan(np.concatenate([*self._truth.values(), self._side]))
        runs = Counter(row.job.hardware for row in rows)
        independent = _INDEPENDENT_SERVING_RUNS if rows[0].job.is_serving else _INDEPENDENT_RUNS
        weights = [min(1, independent / runs[row.job.hardware]) ** 0.5 for row in rows]
        self._weight = np.tile(weights, len(columns) + 1)[self._known]
        of_row = np.array([[row.job.hardware == name for row in rows] for name in devices]).reshape(-1, len(rows))
        self._on_device = np.tile(of_row, len(columns) + 1)[:, self._known]
        self._prior_weights = np.concatenate([1 / spread, *[1 / (_DEVICE_SPREAD * spread)] * len(devices)])
        self._start = np.concatenate([centre, np.zeros(len(devices) * len(group))])

    def solve(self) -> tuple[Coefficients, dict[str, Coefficients]]:
        most = np.concatenate([self._most, np.full(len(self._start) - len(self._most), np.inf)])
        solution = least_squares(
            self._residuals, self._start, self._jacobian, (-np.inf, most), x_scale=1 / self._prior_weights, ftol=1e-6
        )

        def rounded(device: str | None) -> Coefficients:
            values = np.exp(self._logs(solution.x, device))
            return {name: float(f"{value:.4g}") for name, value in zip(self._names, values, strict=True)}

        return rounded(None), {device: rounded(device) for device in self._devices}

    def _logs(self, unknowns: Array, device: str | None) -> Array:
        common, *distances = unknowns.reshape(-1, len(self._names))
        if device not in self._devices:
            return np.asarray(common)
        return np.asarray(np.minimum(common + distances[self._devices.index(device)], self._most))

    def _pulls(self, unknowns: Array, steps: Array) -> Array:
        """The residuals of the runs, with a row for each row of `steps`, which is added to the coefficients."""

        def coefficients_of(job: AutoSettingsJob) -> Coefficients:
            values = np.exp(self._logs(unknowns, job.hardware) + steps)
            return {**assumed(job), **{name: values[:, [index]] for index, name in enumerate(self._names)}}

        predicted = self._predict(coefficients_of, list(self._columns), len(steps))
        logs = {column: np.log(values) for column, values in predicted.items()}
        off = [(logs[column] - self._truth[column]) / usual for column, usual in self._columns.items()]
        past_limit = self._side * (logs.get("reserved_gib", off[0]) - self._limit)
        off.append(np.maximum(past_limit + _CLEARANCE, 0) / _VERDICT_ERROR)
        errors = np.concatenate(off, axis=1)[:, self._known]
        # Cauchy loss: outliers get less weight, since some runs are spoilt by a slow node or a retry.
        return np.asarray(np.sign(errors) * np.sqrt(4 * np.log1p(errors**2 / 4)) * self._weight)

    def _residuals(self, unknowns: Array) -> Array:
        pulls = self._pulls(unknowns, np.zeros((1, len(self._names))))[0]
        return np.concatenate([pulls, (unknowns - self._start) * self._prior_weights])

    def _jacobian(self, unknowns: Array) -> Array:
        """A device's distance moves its own runs as the common coefficient moves all, so one pass gives both."""
        count = len(self._names)
        pulls = self._pulls(unknowns, np.vstack([np.zeros(count), _STEP * np.eye(count)]))
        slopes = ((pulls[1:] - pulls[0]) / _STEP).T
        by_device = [
            slopes * np.outer(is_its_run, self._logs(unknowns, device) < self._most)
            for device, is_its_run in zip(self._devices, self._on_device, strict=True)
        ]
        of_runs = np.hstack([sum(by_device) if by_device else slopes, *by_device])
        return np.vstack([of_runs, np.diag(self._prior_weights)])


def predict_left_out(groups: dict[str, dict[str, Prior]], rows: Sequence[MeasuredRun]) -> tuple[Predictions, str]:
    """With a note on what was left out. A run's range comes from the other folds, so it has not seen the run either."""
    folds, how = _folds(rows)
    predictions = {column: np.zeros(len(rows)) for column in Predictor(rows).columns}
    task = events.Task("fitting with runs left out", len(folds))
    for fold in folds:
        left_out = set(fold)
        fitted = fit(groups, [row for index, row in enumerate(rows) if index not in left_out])
        for column, predicted in Predictor([rows[index] for index in fold])(fitted.of).items():
            predictions[column][fold] = predicted
        task.advance()

    factors: list[dict[str, float]] = [{}] * len(rows)
    for fold in folds:
        of_others = ranges_of(rows, predictions, without=fold)
        for index in fold:
            kinds = stored.kinds_of(rows[index].job.hardware, rows[index].model)
            factors[index] = {figure: stored.factor(of_others, figure, kinds) for figure in stored.UNCALIBRATED}
    return scoring.with_ranges(predictions, factors), f"Each run was predicted by a fit without {how}."


def _folds(rows: Sequence[MeasuredRun]) -> tuple[list[list[int]], str]:
    telling = [index for index, row in enumerate(rows) if row.measured or row.fitted is not None]
    if len(telling) < 2:
        raise Refused(f"calibrating needs two or more runs with {', '.join(Predictor(rows).columns[1:])} or status")
    by_model = defaultdict(list)
    for index, row in enumerate(rows):
        by_model[row.model].append(index)
    # Where some runs have figures, these must be spread over the folds.
    telling = [index for index in telling if rows[index].measured] or telling
    if len({rows[index].model for index in telling}) > 1:
        groups, how = list(by_model.values()), "its model"
    else:
        others = sorted(set(range(len(rows))) - set(telling))
        groups = [[index] for index in (*telling, *others)]
        how = "it (other runs of its model stayed in)"
    most = _MAX_SERVING_FOLDS if rows[0].job.is_serving else _MAX_FOLDS
    return [[index for group in groups[start::most] for index in group] for start in range(min(len(groups), most))], how


def ranges_of(rows: Sequence[MeasuredRun], predictions: Predictions, without: Sequence[int] = ()) -> stored.Ranges:
    kinds = [stored.kinds_of(row.job.hardware, row.model) for row in rows]
    found: stored.Ranges = {}
    for figure in filter(stored.UNCALIBRATED.get, predictions):
        columns = [column for column, its_figure in scoring.RANGE_OF.items() if its_figure == figure]
        ratios = np.array([predictions[column] / measured(rows, column) for column in columns])
        ratios[:, list(without)] = np.nan
        for kind in sorted({kind for of_run in kinds for kind in of_run}):
            off = np.abs(np.log(ratios[:, [kind in of_run for of_run in kinds]]))
            off = np.sort(off[~np.isnan(off)])
            if len(off) >= _FEWEST_RUNS:
                # A new run is as likely to fall in any of the n + 1 gaps between n errors.
                found.setdefault(figure, {})[kind] = round(math.exp(off[round(_COVERED * (len(off) + 1)) - 1]), 4)
    return found
