"""A sweep's swept settings against its main results: as a table, as summary.csv and as plots."""

import functools
import importlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.display.blocks import Answer, Block, Paragraph, Plot, Table
from runner.display.numbers import figure, figures, setting, title_of, unit_of
from runner.display.run_files import NOT_STARTED, RunFiles, flatten, read_run
from runner.errors import Refused
from runner.formats.files import csv_text, write_json, write_text
from runner.formats.run_record import RESULT_FILE, RESULT_FORMAT, SUMMARY_FILE
from runner.formats.typed import RawScalar, read_scalar
from runner.stages import JOB_TYPES

_ERRORS_SHOWN = 10
_LINES_NAMED = 10


@dataclass(frozen=True)
class _Row:
    point: int
    values: dict[str, str]
    run: RunFiles | None
    # The fields that a sweeper optimises.
    objective: list[str]

    @property
    def status(self) -> str:
        return self.run.record.status if self.run else NOT_STARTED

    @functools.cached_property
    def jobs(self) -> dict[str, RunFiles]:
        if self.run is None:
            return {}
        parts = {f"{name}.": step for name, step in self.run.parts().items()} or {"": self.run}
        return {prefix: job for prefix, job in parts.items() if job and job.result}

    @functools.cached_property
    def main(self) -> dict[str, Any]:
        found = {"duration_s": self.run.record.duration_s if self.run else None}
        for prefix, job in self.jobs.items():
            found.update({prefix + name: value for name, value in stage_report(job).headline(job.result).items()})
        return {**{name: self.fields.get(name, found.get(name)) for name in self.objective}, **found}

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        return flatten({prefix.removesuffix("."): job.result for prefix, job in self.jobs.items()})

    def everything(self) -> dict[str, Any]:
        fields = {"point": self.point, **self.values, "status": self.status, **self.main}
        for prefix, job in self.jobs.items():
            plain = {name: value for name, value in job.result.items() if not isinstance(value, dict | list)}
            fields.update({prefix + name: value for name, value in plain.items() if name != "format"})
        return {**fields, "error": self.run.record.error if self.run else None}


def _rows(sweep: RunFiles) -> list[_Row]:
    parts = enumerate(zip(sweep.parts().values(), sweep.config["points"], strict=True))
    objective = sweep.config.get("search", {}).get("objective", [])
    return [_Row(index, flatten(values), run, objective) for index, (run, values) in parts]


def numbers_of(point: Path) -> dict[str, float | None]:
    """What a sweeper can optimise: each number in a point's result or in its row of the table, by its dotted name."""
    row = _Row(0, {}, read_run(point), [])
    found = {**row.fields, **row.main}
    return {name: value for name, value in found.items() if value is None or type(value) in (int, float)}


def _main_fields(rows: list[_Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name, value in row.main.items() if value is not None))


def write_summary_table(directory: Path) -> list[str]:
    """Write summary.csv and the sweep's result.json. Returns each point's status."""
    rows = [row.everything() for row in _rows(read_run(directory))]
    columns = [*dict.fromkeys(name for row in rows for name in row if name != "error"), "error"]
    write_text(directory / SUMMARY_FILE, csv_text([columns, *([row.get(name) for name in columns] for row in rows)]))
    write_json(directory / RESULT_FILE, {"format": RESULT_FORMAT, "points": rows})
    return [row["status"] for row in rows]


def summarise(sweep: RunFiles) -> Iterator[Block]:
    rows = _rows(sweep)
    if not rows:
        return
    yield from _best_point(sweep, rows)
    # The last word of each key is enough, unless two share it.
    last = [key.rpartition(".")[2] for key in rows[0].values]
    keys = last if len(set(last)) == len(last) else list(rows[0].values)
    steps = dict.fromkeys(prefix for row in rows for prefix in row.jobs if prefix)
    for prefix in ("", *steps):
        columns = _columns(rows, prefix, steps)
        same = {title: cells[0] for title, cells in columns.items() if len(rows) > 1 and len(set(cells)) == 1}
        shown = {title: cells for title, cells in columns.items() if title not in same or title in ("status", "time")}
        if shown:
            by_point = zip(rows, *shown.values(), strict=True)
            lines = [[str(row.point), *row.values.values(), *cells] for row, *cells in by_point]
            yield Table(["#", *keys, *shown], lines, prefix and f"Step {prefix[:-1]}", fits_a_pipe=True)
        if said := [f"{title} {cell}" for title, cell in same.items() if title not in shown]:
            yield Paragraph(f"At each point{prefix and f' of {prefix[:-1]}'}: {', '.join(said)}.")
    by_stage = defaultdict(list)
    for job in (job for row in rows for job in row.jobs.values()):
        by_stage[stage_report(job)].append(job)
    for report, jobs in by_stage.items():
        yield from map(Paragraph, report.sweep_notes(jobs))
    errors = [f"Point {row.point}: {row.run.record.error}" for row in rows if row.run and row.run.record.error]
    yield from map(Paragraph, errors[:_ERRORS_SHOWN])


def _columns(rows: list[_Row], prefix: str, steps: Collection[str]) -> dict[str, list[str]]:
    columns = {} if prefix else {"status": [row.status for row in rows]}
    columns.update(_derived_settings(rows, prefix))
    for field in _main_fields(rows):
        if next((step for step in steps if field.startswith(step)), "") == prefix:
            columns[_title(field.removeprefix(prefix))] = figures(field, [row.main.get(field) for row in rows])
    return columns


def _derived_settings(rows: list[_Row], prefix: str) -> dict[str, list[str]]:
    """Those that differ and were not swept. Of another group's option, the first setting stands for all."""
    configs = [flatten(row.jobs[prefix].config) if prefix in row.jobs else {} for row in rows]
    swept = [[row.values.get(key) for row in rows] for key in rows[0].values]
    sections = set(rows[0].values)
    columns = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        cells = [setting(config[key]) if key in config else "-" for config in configs]
        section = key.partition(".")[0]
        differs = len({cell for cell, config in zip(cells, configs, strict=True) if config}) > 1
        if differs and key not in rows[0].values and cells not in swept and section not in sections:
            columns[key.rpartition(".")[2]] = cells
            sections.update({section} & {"device", "model", "memory", "shape_grid", "profiler"})
    return columns


def _title(field: str) -> str:
    return {"duration_s": "time", "best.days": "training"}.get(field) or title_of(field.removeprefix("best."))


def _best_point(sweep: RunFiles, rows: list[_Row]) -> Iterator[Block]:
    direction = sweep.config.get("search", {}).get("sweeper", {}).get("direction")
    if direction not in ("minimize", "maximize"):
        return
    field, choose = rows[0].objective[0], min if direction == "minimize" else max
    if measured := [row for row in rows if row.status == "ok" and type(row.main[field]) in (int, float)]:
        best = choose(measured, key=lambda row: row.main[field])
        settings = " ".join(f"{key}={value}" for key, value in best.values.items())
        yield Answer(f"Best: point {best.point} ({settings}), whose {field} is {figure(field, best.main[field])}.")


def plots(sweep: RunFiles) -> Iterator[Plot]:
    rows = _rows(sweep)
    numbers = {name: [row.main.get(name) for row in rows] for name in _main_fields(rows)}
    fields = [name for name, values in numbers.items() if len({one for one in values if type(one) in (int, float)}) > 1]
    # How long a point took is a result only where there is no other.
    fields = [name for name in fields if name != "duration_s"] or fields
    if fields and rows[0].values:
        key = max(rows[0].values, key=lambda name: len({row.values.get(name) for row in rows}))
        yield Plot(f"Results against {key}", functools.partial(_draw, rows, fields, key), 2.6, len(fields))


def _draw(rows: list[_Row], fields: list[str], key: str, *panels: Any) -> None:
    labels = list(dict.fromkeys(row.values[key] for row in rows))
    numbers = [read_scalar(label) for label in labels]
    numeric = all(isinstance(number, RawScalar) and not isinstance(number.value, bool) for number in numbers)
    place = {label: float(label) if numeric else index for index, label in enumerate(labels)}
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: place[row.values[key]]):
        lines[" ".join(f"{name}={value}" for name, value in row.values.items() if name != key)].append(row)
    for field, axes in zip(fields, panels, strict=True):
        for name, members in lines.items():
            label = name if 1 < len(lines) <= _LINES_NAMED else None
            values = [row.main.get(field) if row.status == "ok" else None for row in members]
            heights = [value if type(value) in (int, float) else math.nan for value in values]
            axes.plot([place[row.values[key]] for row in members], heights, "o-" if numeric else "o", label=label)
        bad = [place[row.values[key]] for row in rows if row.status != "ok"]
        if bad:
            style = {"color": "crimson", "clip_on": False, "transform": axes.get_xaxis_transform()}
            axes.plot(bad, [0] * len(bad), "x", label="not ok", **style)
        if not numeric or len(labels) <= 8:
            axes.set_xticks(list(place.values()), [label[-20:] for label in labels], rotation=0 if numeric else 20)
        unit = unit_of(field).replace("pct", "%").replace("gib", "GiB")
        axes.set(ylabel=_title(field) + (f" ({unit})" if unit else ""), xlabel=key)
        axes.set_ylim(min(0, axes.dataLim.y0), max(axes.dataLim.y1 * 1.1, 0) or 1)


def stage_report(run: RunFiles) -> ModuleType:
    """Each stage has a `report` with `summarise`, `headline` and `sweep_notes`, and maybe `plots` and `details`."""
    if run.record.stage not in JOB_TYPES:
        raise Refused(f"{run.directory} ran the stage '{run.record.stage}', which needs a newer accel-runner")
    return importlib.import_module(f"runner.stages.{run.record.stage}.report")
