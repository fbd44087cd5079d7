"""shapes.csv: a row for each shape tried, on disk as soon as the shape is done."""

from collections.abc import Sequence
from pathlib import Path

from runner.formats.files import csv_text, write_text
from runner.formats.redaction import redact
from runner.stages.warm.shapes.plan import Plan, Shape

_MEASURES = ("first_call_s", "repeat_call_s", "eager_call_s", "difference")


class ShapeTable:
    def __init__(self, path: Path, plans: Sequence[Plan]) -> None:
        self._path = path
        self._axes = list(dict.fromkeys(axis for plan in plans for axis in plan.axes))
        self.first_failure: str | None = None
        self.served: dict[str, set[Shape]] = {plan.network: set() for plan in plans}
        write_text(path, csv_text([["network", *self._axes, "outcome", *_MEASURES, "error"]]))

    def add(self, plan: Plan, shapes: Sequence[Shape], outcome: str, error: str = "", **measures: float) -> None:
        figures = [float(f"{measures[name]:.5g}") if name in measures else None for name in _MEASURES]
        rows = (
            [plan.network, *map(plan.named(shape).get, self._axes), outcome, *figures, redact(error)]
            for shape in shapes
        )
        # One write for whole rows, so a run that is killed leaves a table that still reads.
        with self._path.open("ab", buffering=0) as table:
            table.write(csv_text(rows).encode(errors="backslashreplace"))
        self.served[plan.network].update(shapes if outcome in ("ok", "cached", "in_range") else ())
        if error and shapes and not self.first_failure:
            where = ", ".join(f"{axis} {size}" for axis, size in plan.named(shapes[0]).items())
            self.first_failure = f"{plan.network} at {where or 'its one shape'}: {error}"
