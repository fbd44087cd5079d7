"""The outcome of each shape. Every mode reports here, and shapes.csv and all counters follow from it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.formats.files import csv_text, write_text
from runner.formats.redaction import redact
from runner.stages.warm.result import NetworkResult
from runner.stages.warm.shapes.plan import Plan, Shape

_MEASURES = ("first_call_s", "repeat_call_s", "eager_call_s", "difference")
_SERVED_OUTCOMES = ("ok", "cached", "in_range")


class ShapeTable:
    def __init__(self, path: Path, plans: Sequence[Plan]) -> None:
        self._path = path
        self._axes = list(dict.fromkeys(axis for plan in plans for axis in plan.axes))
        self.first_failure: str | None = None
        # By network: the planned shapes that the cache serves now, those that it served before, and those that failed.
        self.served: dict[str, set[Shape]] = {plan.network: set() for plan in plans}
        self._cached: dict[str, set[Shape]] = defaultdict(set)
        self._failed: dict[str, set[Shape]] = defaultdict(set)
        self._covers: dict[str, Callable[[Shape], bool]] = {}
        write_text(path, csv_text([["network", *self._axes, "outcome", *_MEASURES, "error"]]))

    def add(self, plan: Plan, shapes: Sequence[Shape], outcome: str, error: str = "", **measures: float) -> None:
        """Shapes with an error count as failed."""
        figures = [float(f"{measures[name]:.5g}") if name in measures else None for name in _MEASURES]
        rows = (
            [plan.network, *map(plan.named(shape).get, self._axes), outcome, *figures, redact(error)]
            for shape in shapes
        )
        # One write for whole rows, so a run that is killed leaves a table that still reads.
        with self._path.open("ab", buffering=0) as table:
            table.write(csv_text(rows).encode(errors="backslashreplace"))
        if outcome in _SERVED_OUTCOMES:
            self.served[plan.network].update(shapes)
        if outcome == "cached":
            self.mark_cached(plan, shapes)
        if error or outcome == "failed":
            self._failed[plan.network].update(shapes)
        if error and shapes and not self.first_failure:
            where = ", ".join(f"{axis} {size}" for axis, size in plan.named(shapes[0]).items())
            self.first_failure = f"{plan.network} at {where or 'its one shape'}: {error}"

    def mark_cached(self, plan: Plan, shapes: Sequence[Shape]) -> None:
        """For shapes that were in the cache before this run, whatever their outcome is called."""
        self._cached[plan.network].update(shapes)

    def set_coverage(self, plan: Plan, covers: Callable[[Shape], bool]) -> None:
        """For a cache that can serve more than this run's shapes. Without this, only those count as covered."""
        self._covers[plan.network] = covers

    def fill_counters(self, plan: Plan, counts: NetworkResult, *, only_listed: bool) -> None:
        """A run that has `only_listed` the shapes has warmed none."""
        name = plan.network
        covers = self._covers.get(name, self.served[name].__contains__)
        counts.shapes_warmed = 0 if only_listed else len(self.served[name])
        counts.shapes_cached = len(self._cached[name])
        counts.shapes_failed = len(self._failed[name])
        counts.shapes_covered = sum(map(covers, plan.possible_shapes()))
