"""A table of serving runs, for `job=score_serving` and `job=calibrate_serving`."""

import dataclasses
import functools
import math
import re
from pathlib import Path
from typing import Any

from runner.formats import typed
from runner.formats.tables import Table, is_empty
from runner.stages.auto_settings.calibration import scoring
from runner.stages.auto_settings.calibration.scoring import MeasuredRun, Runs
from runner.stages.auto_settings.calibration.stored import SERVING_FIGURES
from runner.stages.auto_settings.serving.cost import GRAPHS_GIB, Replica
from runner.stages.auto_settings.settings import AutoSettingsJob, Engine, KvCache, Weights

_NEEDED = ("layers", "hidden", "ffn", "heads", "vocab")
_COUNTS = ("tp", "pp", "ep", "attention_dp", "input_tokens", "output_tokens")
_OF_A_LOAD = {"load", "concurrency", "input_tokens", "output_tokens"}
_MORE_COUNTS = ("concurrency", "max_model_len", "devices")
# Each column that overrides a setting under `serving`, with the setting's name and words.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "engine": ("engine", Engine),
    "weight_precision": ("weights", Weights),
    "kv_precision": ("kv_cache", KvCache),
}
_SAME_AS = {"nim": "trtllm", "vllm-ascend": "vllm", "w8a8": "int8", "w4a16": "int4", "fp4": "nvfp4", "fp8_e4m3": "fp8"}
_TEXTS = ("device", "engine_version", "speculative", *_SETTINGS)
_WORDS = {"load": ("closed", "batch", "burst"), "status": ("ok", "oom", "no_room")}
_KNOWN = (*scoring.MODEL_COLUMNS, *_COUNTS, *_TEXTS, *_WORDS, *SERVING_FIGURES, *_MORE_COUNTS, "memory_fraction")


def read_runs(path: Path, job: AutoSettingsJob) -> Runs:
    @functools.cache
    def job_with(device: str | None = None, **settings: Any) -> AutoSettingsJob:
        of_row = dataclasses.replace(job, device=scoring.device_named(device, job)).changed("serving", **settings)
        of_row.check_device()
        return of_row

    return scoring.read_table(path, _NEEDED, _KNOWN, _value, lambda row: _run(job_with(**_settings(row)), row))


def _value(table: Table, line: int, name: str, cell: str) -> Any:
    if name in _WORDS:
        return table.word(line, name, cell, _WORDS[name])
    if name in _TEXTS:
        return None if is_empty(cell) or cell.strip().lower() in ("auto", "none") else cell.strip()
    if name in (*SERVING_FIGURES, "memory_fraction"):
        return scoring.above_zero(table, line, name, cell)
    if name in (*_COUNTS, *_MORE_COUNTS):
        return table.whole(line, name, cell, lowest=1)
    return scoring.value_of(table, line, name, cell)


def _settings(row: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {name: row[name] for name in ("device", "memory_fraction") if name in row}
    for column, (name, kind) in _SETTINGS.items():
        if word := row.get(column, "").lower():
            settings[name] = typed.build(kind, _SAME_AS.get(word, word), column)
    if settings.get("engine") == "trtllm" and settings.get("weights") in ("fp8", "nvfp4"):
        # NVIDIA's checkpoints for this engine quantise the cache too.
        settings.setdefault("kv_cache", "fp8")
    return settings


def _run(job: AutoSettingsJob, row: dict[str, Any]) -> MeasuredRun:
    if "speculative" in row:
        raise ValueError("speculative decoding is not modelled")
    if row.keys() & {"load", "ttft_ms", "tpot_ms", "output_tok_s"} and (absent := _OF_A_LOAD - row.keys()):
        raise ValueError(f"a row with a load or a time needs {min(absent)}")
    # An engine does not start unless its cache holds the longest request.
    row.setdefault("input_tokens", row.get("max_model_len", 1))
    replica = Replica(
        users=row["concurrency"] if "load" in row else math.nan,
        at_once=row.get("load") != "closed",
        graphs_gib=GRAPHS_GIB if re.match(r"v?(0\.(2[1-9]|[3-9]\d)|[1-9])", row.get("engine_version", "")) else 0,
        **{name: row.get(name, 1) for name in _COUNTS},
    )
    model = scoring.model_of(row)
    if model.heads % replica.tp or (model.experts or 1) % replica.ep or replica.pp > model.layers:
        raise ValueError("tp must divide the heads and ep the experts, and pp cannot be more than the layers")
    fitted = row["status"] == "ok" if "status" in row else None
    return MeasuredRun(job, model, replica, fitted, {name: row[name] for name in SERVING_FIGURES if name in row})
