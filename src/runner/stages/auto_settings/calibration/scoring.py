"""`job=score_layouts`: a table of layouts, predictions for its rows, and their errors where it has measurements.

A row's cells may override the job's settings.
"""

import dataclasses
import difflib
import functools
import math
import re
import typing
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.display.numbers import count
from runner.errors import Refused, suggest
from runner.formats.files import csv_text, write_text
from runner.formats.tables import Table, is_empty
from runner.stages.auto_settings.calibration import stored
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.memory_model import Footprint
from runner.stages.auto_settings.cost.pricing import Prices
from runner.stages.auto_settings.frameworks import Loss
from runner.stages.auto_settings.layouts import MODULES, Array, Candidate, default_split, module_bits
from runner.stages.auto_settings.result import PREDICTIONS_FILE, AutoSettingsResult, Errors, bound_names
from runner.stages.auto_settings.serving.cost import Replica, ServingPrices
from runner.stages.auto_settings.settings import AutoSettingsJob, MemorySettings, Method, Precision, Recompute, Saver
from runner.workload.known_devices import recognise, shipped_devices
from runner.workload.model.architecture import Architecture, adapters_of
from runner.workload.settings import DeviceSettings

_OF_AUTO_SETTINGS = ("precision", "method", "lora_rank", "lora_targets")
_OF_MEMORY = ("master_weights", "loss", "fused_kernels", "gradient_bytes", "flash_attention")
_OVERRIDES = ("device", *_OF_AUTO_SETTINGS, *_OF_MEMORY, "compile", "other_flags")
_OVERLAP_FLAGS = {
    "overlap-grad-reduce": "gradients",
    "overlap-param-gather": "weights",
    **dict.fromkeys(("tp-comm-overlap", "use-mc2", "use-ascend-mc2", "use-ascend-coc"), "tp"),
}
_SHORT_MODULE_NAMES = {"norm": "layernorm", "act": "moe_act", "up_proj": "mla_up_proj"}
MEASURED = ("allocated_gib", "reserved_gib", "stage0_reserved_gib", "step_s")
_NEEDED = ("layers", "hidden", "ffn", "heads", "vocab", "seq", "dp", "tp", "pp", "mbs", "microbatches")
_FROM_ZERO = (
    *("experts", "topk", "expert_ffn", "shared_expert_ffn", "dense_layers"),
    *("q_lora_rank", "kv_lora_rank", "rope_head_dim", "v_head_dim"),
)
_ROUTER_GROUPS = ("expert_groups", "topk_groups")
_FROM_ONE = ("kv_heads", "head_dim", "cp", "ep", "vpp", "expert_tp", "gradient_bytes", *_ROUTER_GROUPS)
_WORDS = {"mlp": ("gated", "plain"), "recompute": typing.get_args(Recompute), "status": ("ok", "oom")}
# A word that is not among these costs its row the prediction, and not the whole table.
_SETTING_WORDS = {"precision": Precision, "method": Method, "loss": Loss}
_TRUTHS = ("tied", "sp", "master_weights", "fused_kernels", "compile", "flash_attention")
_TEXTS = ("device", "lora_targets", "recomputed_modules", "other_flags", *_SETTING_WORDS)
_WINDOW = {"sliding_window": "window", "sliding_layers": "window_layers"}
_SIZES = ("layers", "hidden", "ffn", "heads", "vocab", "tied", *_FROM_ZERO, *_ROUTER_GROUPS)
MODEL_COLUMNS = (*_SIZES, *_WINDOW, "kv_heads", "head_dim", "mlp", "model")
_COUNTS = ("zero", "recompute_num_layers", "lora_rank")
_KNOWN = (*MODEL_COLUMNS, *_NEEDED, *_FROM_ONE, *_WORDS, *_TRUTHS, *_TEXTS, *_COUNTS, *MEASURED)
_MAX_LAYERS = 10_000
Predictions = dict[str, Array]
# The figure whose range each measured column takes.
RANGE_OF = {column: column.removeprefix("stage0_") for column in (*MEASURED, *stored.SERVING_FIGURES)}
_MIN_TIMED_FOR_REGRET = 5
_FIRST_STEP_NOTE = (
    "Allocated memory is predicted as it is logged: mostly for the first step, before the optimizer has its moments. "
    "Reserved memory, and the verdict on fitting, are for the later steps."
)
_UPCAST_NOTE = (
    "Sharded runs without master weights are priced between 16 bits and float32, since accelerate upcasts FSDP's "
    "weights under mixed precision, and a table does not say whether it did."
)


def _job_with(job: AutoSettingsJob, **cells: Any) -> AutoSettingsJob:
    memory = {name: cells[name] for name in _OF_MEMORY if name in cells}
    if "compile" in cells:
        memory.setdefault("fused_kernels", cells["compile"])
    if "other_flags" in cells:
        flags = [word.lstrip("-").replace("_", "-") for word in _words(cells["other_flags"])]
        memory["overlap"] = sorted({_OVERLAP_FLAGS[flag] for flag in flags if flag in _OVERLAP_FLAGS})
        if job.framework.has_savers:
            memory["savers"] = [flag for flag in flags if flag in typing.get_args(Saver)]
    job = dataclasses.replace(job, device=device_named(cells.get("device"), job)).changed("memory", **memory)
    job = job.changed("auto_settings", **{name: cells[name] for name in _OF_AUTO_SETTINGS if cells.get(name)})
    job.check_method()
    job.check_device()
    return job


def device_named(cell: str | None, job: AutoSettingsJob) -> DeviceSettings:
    if cell is None or cell.lower() == job.hardware.lower():
        return stored.with_local_device(job)[0].device
    if device := shipped_devices().get(cell.lower()) or recognise(cell) or recognise(cell.upper()):
        return device
    raise ValueError(f"device '{cell[:40]}' is no option of the device group{suggest(cell, shipped_devices())}")


def _recomputed_modules(row: dict[str, Any]) -> tuple[int, bool]:
    """The modules' bits, and whether the attention scores are recomputed too."""
    names = [_SHORT_MODULE_NAMES.get(word, word) for word in _words(row.get("recomputed_modules", ""))]
    if unknown := set(names) - {*MODULES, "core_attn"}:
        raise ValueError(f"recomputed_modules names '{min(unknown)[:40]}', not one of core_attn, {', '.join(MODULES)}")
    return module_bits(name for name in names if name in MODULES), "core_attn" in names


def _words(cell: str) -> list[str]:
    return re.findall(r"[\w-]+", cell.lower())


@dataclass(frozen=True)
class MeasuredRun:
    # The table's job with this row's settings. Rows with the same settings share one object.
    job: AutoSettingsJob
    model: Architecture
    # A `Candidate` for training, a `Replica` for serving.
    candidate: Any
    # None where the table does not say.
    fitted: bool | None
    measured: dict[str, float]


@dataclass(frozen=True)
class Runs:
    titles: list[str]
    # Each row's cells, and why it cannot be predicted if it cannot.
    lines: list[tuple[list[str], str | None]]
    # Those that can be predicted.
    rows: list[MeasuredRun]
    notes: list[str]


def read_runs(path: Path, job: AutoSettingsJob) -> Runs:
    job_with = functools.cache(functools.partial(_job_with, job))
    runs = read_table(path, _NEEDED, _KNOWN, value_of, functools.partial(_run, job_with))
    if odd := sum(_is_unusual(row.candidate, job.memory) for row in runs.rows):
        runs.notes.append(f"{count(odd, 'row')} priced as given, though {job.software} takes no such zero or vpp.")
    return runs


def read_table(
    path: Path,
    needed: Sequence[str],
    known: Sequence[str],
    read: Callable[..., Any],
    run_of: Callable[..., MeasuredRun],
) -> Runs:
    """`read` gives a known column's value, as `value_of` does. `run_of` gets those that are not empty, by name."""
    table = Table(path, lambda names: len(names & {*needed}) >= 4, f"the columns {', '.join(needed)}")
    if absent := [name for name in needed if name not in table.columns]:
        raise Refused(f"{path} lacks the column {', '.join(absent)}")
    # Columns with an earlier run's predictions are replaced.
    kept = [index for index, name in enumerate(table.columns) if name and not name.startswith("pred_")]
    rows = []
    problems = []
    lines: list[tuple[list[str], str | None]] = []
    for line, cells in table:
        named = zip(table.columns, cells, strict=True)
        values = {name: read(table, line, name, cell) for name, cell in named if name in known}
        problem = None
        try:
            if empty := [name for name in needed if values[name] is None]:
                raise ValueError(f"{empty[0]} is empty")
            rows.append(run_of({name: value for name, value in values.items() if value is not None}))
        except (ValueError, Refused) as error:
            problem = str(error).partition("; choose")[0]
            problems.append(f"line {line}: {error}")
        lines.append(([cells[index].strip() for index in kept], problem))
    if not rows:
        raise Refused(f"{path}, {problems[0]}" if problems else f"{path} has no rows")
    notes = [
        f"The column '{name}' is not read; did you mean '{near[0]}'?"
        for name in (table.columns[index] for index in kept)
        if name not in known and (near := difflib.get_close_matches(name, {*known} - {*table.columns}, 1, 0.75))
    ]
    if problems:
        first = problems[0].partition("; choose")[0]
        notes.append(f"{count(len(problems), 'row')} could not be predicted, and pred_note says why. First, {first}.")
    return Runs([table.titles[index] for index in kept], lines, rows, notes)


def _is_unusual(one: Candidate, memory: MemorySettings) -> bool:
    stages = len(one.split)
    return one.zero not in memory.zero or (one.vpp > 1 and (stages == 1 or one.microbatches % stages > 0))


def value_of(table: Table, line: int, name: str, cell: str) -> Any:
    if name in _WORDS:
        return table.word(line, name, cell, _WORDS[name])
    if name in _TEXTS:
        text = "" if is_empty(cell) else cell.strip()
        # Many logs have a column `loss` with the training loss.
        if name == "loss" and not text[:1].isalpha():
            return None
        # Under `other_flags`, an empty cell says that no flag was on.
        return text if text or name == "other_flags" else None
    if name in _TRUTHS:
        return table.truth(line, name, cell)
    if name in MEASURED:
        return above_zero(table, line, name, cell)
    return None if name == "model" else table.whole(line, name, cell, lowest=int(name in (*_NEEDED, *_FROM_ONE)))


def above_zero(table: Table, line: int, name: str, cell: str) -> float | None:
    if (number := table.number(line, name, cell)) is not None and number <= 0:
        raise table.refusal(line, name, cell, "not above 0; leave it empty if it was not measured")
    return number


def model_of(row: dict[str, Any]) -> Architecture:
    if row.get("sliding_layers", 0) > (row["layers"] if row.get("sliding_window") else 0):
        raise ValueError("sliding_layers needs a sliding_window, and cannot be more than the layers")
    return Architecture(
        **{_WINDOW.get(name, name): row[name] for name in (*_SIZES, *_WINDOW) if name in row},
        kv_heads=row.get("kv_heads", row["heads"]),
        head_dim=row.get("head_dim", row["hidden"] // row["heads"]),
        gated=row.get("mlp") != "plain",
    )


def _run(job_with: Callable[..., AutoSettingsJob], row: dict[str, Any]) -> MeasuredRun:
    if max(row["layers"], row["pp"]) > _MAX_LAYERS:
        raise ValueError(f"layers and pp may be at most {_MAX_LAYERS:,}")
    for name, kind in _SETTING_WORDS.items():
        if name in row:
            row[name] = row[name].lower()
            if row[name] not in typing.get_args(kind):
                raise ValueError(f"{name} is '{row[name][:40]}', not one of {', '.join(typing.get_args(kind))}")
    job = job_with(**{name: row[name] for name in _OVERRIDES if name in row})
    model = model_of(row)
    if job.is_frozen:
        # It refuses targets that the model lacks.
        adapters_of(model, job.auto_settings.lora_rank, job.auto_settings.lora_targets)
    fitted = {"ok": True, "oom": False}.get(row.get("status", ""))
    # The memory reported by an out-of-memory run is not its real peak.
    measured = {name: row[name] for name in MEASURED if name in row and fitted is not False}
    return MeasuredRun(job, model, _candidate(row, model, job.memory), fitted, measured)


def _candidate(row: dict[str, Any], model: Architecture, memory: MemorySettings) -> Candidate:
    dp, tp, vpp, cp, ep = (row.get(name, 1) for name in ("dp", "tp", "vpp", "cp", "ep"))
    zero = row.get("zero", memory.zero[0])
    if dp * cp == 1 and zero in (2, 3) and 0 in memory.zero:
        # FSDP on one device shards nothing.
        zero = 0
    split = default_split(model, row["pp"], vpp, memory.stage_split)
    if split is None:
        raise ValueError(f"{model.layers} layers do not fill {row['pp']} stages of {vpp} chunks")
    if model.heads % tp:
        raise ValueError(f"tp={tp} does not divide the {model.heads} heads")
    if zero > 3:
        raise ValueError(f"zero must be from 0 to 3, not {zero}")
    # Megatron's default is tp. Where that leaves too few devices for ep, the run must have had less.
    expert_tp = row.get("expert_tp", math.gcd(tp, dp * cp * tp // ep)) if model.experts else 1
    if model.experts % ep or dp * cp * tp % (ep * expert_tp):
        raise ValueError(f"ep={ep} must divide the experts, and ep × expert_tp must divide dp × cp × tp")
    recompute = row.get("recompute")
    if recompute == "partial" and "recompute_num_layers" not in row:
        raise ValueError("recompute=partial needs recompute_num_layers")
    modules, scores = _recomputed_modules(row) if recompute in (None, "selective") else (0, False)
    return Candidate(
        **{name: row[name] for name in ("dp", "tp", "vpp", "cp", "ep", "mbs", "microbatches") if name in row},
        seq_len=row["seq"],
        sp=row.get("sp", "sp" in memory.parallelism) and tp > 1,
        zero=zero,
        selective=scores or (recompute == "selective" and not modules),
        recomputed={"full": model.layers, "partial": row.get("recompute_num_layers", 0)}.get(recompute or "", 0),
        split=split,
        expert_tp=expert_tp,
        modules=modules,
    )


def score(runs: Runs, run_dir: Path) -> AutoSettingsResult:
    jobs = {id(row.job): row.job for row in runs.rows}
    stored.check_own_calibration(list(jobs.values()))
    coefficients = {key: stored.calibration_for(row_job).coefficients for key, row_job in jobs.items()}
    predictions = Predictor(runs.rows)(lambda row_job: coefficients[id(row_job)])
    kinds = {(id(row.job), row.model): row for row in runs.rows}
    calibrations = {key: stored.calibration_for(row.job, row.model) for key, row in kinds.items()}
    notes = list(dict.fromkeys(note for one in calibrations.values() for note in one.notes))
    factors = [calibrations[id(row.job), row.model].range_factors for row in runs.rows]
    result = result_of(runs, with_ranges(predictions, factors), notes, run_dir)
    result.calibrated = all(one.calibrated for one in calibrations.values())
    return result


def result_of(runs: Runs, predictions: Predictions, notes: list[str], run_dir: Path) -> AutoSettingsResult:
    """Also writes the predictions. With several devices, the cap that it reports is the first row's."""
    _write_predictions(runs, predictions, run_dir)
    first = runs.rows[0].job
    if first.framework.logs_first_step and not first.is_serving:
        notes.append(_FIRST_STEP_NOTE)
    sharded = [row.job for row in runs.rows if not first.is_serving and row.candidate.zero >= 2]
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
        self.columns = ("fits", *(stored.SERVING_FIGURES if rows[0].job.is_serving else MEASURED))
        self._groups: list[tuple[list[int], AutoSettingsJob, Callable[..., Any]]] = []
        for (_, model), indices in groups.items():
            job = rows[indices[0]].job
            candidates = [rows[index].candidate for index in indices]
            if job.is_serving:
                replicas = Replica(*np.array(candidates, float).T)
                self._groups.append((indices, job, functools.partial(ServingPrices, job, model, replicas)))
            else:
                self._groups.append((indices, job, functools.partial(Prices, Footprint(job, model, candidates))))

    def __call__(
        self,
        coefficients_of: Callable[[AutoSettingsJob], Coefficients],
        columns: Sequence[str] = (),
        tries: int | None = None,
    ) -> Predictions:
        """With `tries`, each coefficient is a column of so many values, and each prediction gets as many rows."""
        columns = columns or self.columns
        predictions = {column: np.zeros(self._count if tries is None else (tries, self._count)) for column in columns}
        for indices, job, priced in self._groups:
            prices = priced(coefficients_of(job))
            for name in columns:
                predictions[name][..., indices] = prices.figures[name] if job.is_serving else getattr(prices, name)
        return predictions


def with_ranges(predictions: Predictions, factors: Sequence[dict[str, float]]) -> Predictions:
    bounds: Predictions = {}
    for column in filter(RANGE_OF.get, predictions):
        factor = np.array([of_row[RANGE_OF[column]] for of_row in factors])
        bounds.update(zip(bound_names(column), stored.bounds(predictions[column], factor), strict=True))
    return {**predictions, **bounds}


def _write_predictions(runs: Runs, predictions: Predictions, run_dir: Path) -> None:
    numbers = [name for name in predictions if name != "fits"]
    table: list[list[object]] = [[*runs.titles, *(f"pred_{name}" for name in ("fits", *numbers, "note"))]]
    index = 0
    for cells, problem in runs.lines:
        if problem:
            table.append([*cells, *[""] * (1 + len(numbers)), problem])
        else:
            figures = ["" if np.isnan(value := predictions[name][index]) else float(f"{value:.6g}") for name in numbers]
            table.append([*cells, bool(predictions["fits"][index]), *figures, ""])
            index += 1
    write_text(run_dir / PREDICTIONS_FILE, csv_text(table))


def errors_of(rows: Sequence[MeasuredRun], predictions: Predictions) -> Errors:
    errors = Errors(len(rows))
    for column in filter(RANGE_OF.get, predictions):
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
    if "step_s" in predictions and (regrets := _regrets(rows, predictions)):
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
