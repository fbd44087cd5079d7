"""A table of layouts, with or without measurements."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.display.units import count
from runner.errors import Refused
from runner.formats.tables import Table
from runner.stages.auto_settings.memory_settings import MemorySettings
from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.search.layouts import Candidate
from runner.stages.auto_settings.search.splits import default_split

MEASURED = ("allocated_gib", "reserved_gib", "stage0_reserved_gib", "step_s")
_NEEDED = ("layers", "hidden", "ffn", "heads", "vocab", "seq", "dp", "tp", "pp", "mbs", "microbatches")
_FROM_ZERO = (
    *("experts", "topk", "expert_ffn", "shared_expert_ffn", "dense_layers"),
    *("q_lora_rank", "kv_lora_rank", "rope_head_dim", "v_head_dim"),
)
_FROM_ONE = ("kv_heads", "head_dim", "cp", "ep", "vpp")
_WORDS = {"mlp": ("gated", "plain"), "recompute": ("none", "selective", "full"), "status": ("ok", "oom")}
_KNOWN = (*_NEEDED, *_FROM_ZERO, *_FROM_ONE, *_WORDS, *MEASURED, "zero", "tied", "sp", "model")
_MAX_LAYERS = 10_000


@dataclass(frozen=True)
class MeasuredRun:
    cells: list[str]
    model: Architecture
    candidate: Candidate
    # None where the table does not say.
    fitted: bool | None
    measured: dict[str, float]


@dataclass(frozen=True)
class Runs:
    titles: list[str]
    rows: list[MeasuredRun]
    notes: list[str]


def read_runs(path: Path, memory: MemorySettings) -> Runs:
    table = Table(path, lambda names: len(names & {*_NEEDED}) >= 4, f"the columns {', '.join(_NEEDED)}")
    if absent := [name for name in _NEEDED if name not in table.columns]:
        raise Refused(f"{path} lacks the column {', '.join(absent)}")
    # Columns with an earlier run's predictions are replaced.
    kept = [index for index, name in enumerate(table.columns) if name and not name.startswith("pred_")]
    rows = []
    for line, cells in table:
        values = {
            name: _value(table, line, name, cell)
            for name, cell in zip(table.columns, cells, strict=True)
            if name in _KNOWN
        }
        given = {name: value for name, value in values.items() if value is not None}
        try:
            rows.append(_run([cells[index].strip() for index in kept], given, memory))
        except ValueError as error:
            raise Refused(f"{path}, line {line}: {error}") from error
    if not rows:
        raise Refused(f"{path} has no rows")
    notes = [
        f"The column '{name}' is not read; did you mean '{near[0]}'?"
        for name in (table.columns[index] for index in kept)
        if name not in _KNOWN and (near := difflib.get_close_matches(name, {*_KNOWN} - {*table.columns}, 1, 0.75))
    ]
    if odd := sum(_is_unusual(row.candidate, memory) for row in rows):
        notes.append(f"{count(odd, 'row')} priced as given, though {memory.framework} takes no such zero or vpp.")
    return Runs([table.titles[index] for index in kept], rows, notes)


def _is_unusual(one: Candidate, memory: MemorySettings) -> bool:
    stages = len(one.split)
    return one.zero not in memory.zero or (one.vpp > 1 and (stages == 1 or one.microbatches % stages > 0))


def _value(table: Table, line: int, name: str, cell: str) -> Any:
    if name in _WORDS:
        return table.word(line, name, cell, _WORDS[name])
    if name in ("tied", "sp"):
        return table.truth(line, name, cell)
    if name in MEASURED:
        if (number := table.number(line, name, cell)) is not None and number <= 0:
            raise table.refusal(line, name, cell, "not above 0; leave it empty if it was not measured")
        return number
    return None if name == "model" else table.whole(line, name, cell, lowest=int(name in (*_NEEDED, *_FROM_ONE)))


def _run(cells: list[str], row: dict[str, Any], memory: MemorySettings) -> MeasuredRun:
    if empty := [name for name in _NEEDED if name not in row]:
        raise ValueError(f"{empty[0]} is empty")
    if max(row["layers"], row["pp"]) > _MAX_LAYERS:
        raise ValueError(f"layers and pp may be at most {_MAX_LAYERS:,}")
    model = Architecture(
        **{
            name: row[name]
            for name in ("layers", "hidden", "ffn", "heads", "vocab", "tied", *_FROM_ZERO)
            if name in row
        },
        kv_heads=row.get("kv_heads", row["heads"]),
        head_dim=row.get("head_dim", row["hidden"] // row["heads"]),
        gated=row.get("mlp") != "plain",
    )
    vpp, cp, ep, zero = row.get("vpp", 1), row.get("cp", 1), row.get("ep", 1), row.get("zero", memory.zero[0])
    split = default_split(model, row["pp"], vpp, memory.stage_split)
    if split is None or any(count % vpp for count in split):
        raise ValueError(f"{model.layers} layers do not fill {row['pp']} stages of {vpp} chunks")
    if model.heads % row["tp"]:
        raise ValueError(f"tp={row['tp']} does not divide the {model.heads} heads")
    if zero > 3:
        raise ValueError(f"zero must be from 0 to 3, not {zero}")
    if model.experts % ep or row["dp"] * cp % ep:
        raise ValueError(f"ep={ep} must divide both the experts and dp × cp")
    candidate = Candidate(
        **{name: row[name] for name in ("dp", "tp", "mbs", "microbatches")},
        seq_len=row["seq"],
        vpp=vpp,
        cp=cp,
        ep=ep,
        sp=row.get("sp", "sp" in memory.parallelism) and row["tp"] > 1,
        zero=zero,
        selective=row.get("recompute") == "selective",
        recomputed=model.layers if row.get("recompute") == "full" else 0,
        split=split,
    )
    fitted = {"ok": True, "oom": False}.get(row.get("status", ""))
    # The memory reported by an out-of-memory run is not its real peak.
    measured = {name: row[name] for name in MEASURED if name in row and fitted is not False}
    return MeasuredRun(cells, model, candidate, fitted, measured)
