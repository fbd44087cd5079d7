"""What a warm run found: the fields of its result.json, and the rows of its shapes.csv."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runner.building.recording.findings import NetworkResult
from runner.formats.files import csv_text, write_text
from runner.formats.redaction import redact
from runner.inject.compiler_hooks.records import Usage
from runner.stages.warm.networks.shapes import Plan, Shape

SHAPES_FILE = "shapes.csv"
PROBLEMS_FILE = "conv_problems.txt"
_MEASURES = ("first_call_s", "repeat_call_s", "eager_call_s", "difference")
_SERVED_OUTCOMES = ("ok", "cached", "in_range")


@dataclass
class Alternative:
    """One way to serve shapes that were not warmed, with its mean times."""

    setting: str
    first_call_s: float
    repeat_call_s: float


@dataclass
class ExecMisses:
    """Convolution problems that `exec` could not adapt, and that are still not warmed."""

    problems: int
    calls: int
    # A list of them for `shape_grid.file`.
    file: str


@dataclass
class ProgramRuns:
    plain_s: float
    exec_s: float
    # From the end of the first module call to the end of the last, without each module's first call.
    steady_speedup: float | None
    same_output: bool
    # The first lines in which the outputs differ: "-" without `exec`, "+" with it.
    differences: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class CacheResult(Usage):
    # What the program has added.
    files: int
    size_bytes: int


@dataclass
class WarmResult:
    mode: str
    backend: str
    networks: dict[str, NetworkResult]
    # Whether a fresh process was measured to be faster with the cache.
    persistent: bool = False
    cache_dir: str | None = None
    # What another process needs in order to find the cache.
    cache_folders: list[str] = field(default_factory=list)
    cache_variables: dict[str, str] = field(default_factory=dict)
    shapes_planned: int = 0
    shapes_warmed: int = 0
    shapes_cached: int = 0
    shapes_failed: int = 0
    coverage_pct: dict[str, float] = field(default_factory=dict)
    conv_problems: int | None = None
    conv_problems_cached: int | None = None
    cold_call_s: float | None = None
    first_call_s: float | None = None
    # What `record_shapes` wrote.
    shape_file: str | None = None
    calls_recorded: int | None = None
    calls_covered_pct: float | None = None
    # The share of calls whose convolutions are all warmed, or can be adapted to warmed ones by `exec`.
    exec_covered_pct: float | None = None
    # The extra convolution arithmetic that adapting costs those calls.
    exec_padding_pct: float | None = None
    # The same two once this grid is warmed. Only `warm.mode=coverage` has them.
    planned_covered_pct: float | None = None
    planned_padding_pct: float | None = None
    # The route that this run measured as the best, and that `exec` follows.
    exec_route: str | None = None
    exec_misses: ExecMisses | None = None
    # The folders under `packages/` that this run built or checked. None in a mode that has no packages.
    packages: list[str] | None = None
    # The time of a program's outermost module calls without `exec` over their time under it, and its 90% confidence
    # interval. All are 1 if no package was kept.
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # The names for `exec --allow` that this speed-up needs.
    allow: list[str] = field(default_factory=list)
    # torch's threads in that measurement, and what the packages add to a process's memory and to its first calls.
    threads: int | None = None
    extra_memory_mib: float | None = None
    first_call_extra_s: float | None = None
    # After this many outermost calls, a process has won that time back.
    break_even_calls: int | None = None
    # The program, as it is typed after `exec --`.
    command: list[str] | None = None
    program: ProgramRuns | None = None
    # A program's compile caches, by their names.
    caches: dict[str, CacheResult] = field(default_factory=dict)
    budget_used_up: bool = False
    alternatives: list[Alternative] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_up(self) -> None:
        networks = self.networks.values()
        for name in ("shapes_planned", "shapes_warmed", "shapes_cached", "shapes_failed"):
            setattr(self, name, sum(getattr(network, name) for network in networks))
        for name, counts in self.networks.items():
            self.coverage_pct[name] = 100 * counts.shapes_covered / counts.shapes_possible
        for name in ("cold_call_s", "first_call_s"):
            times = [getattr(network, name) for network in networks if getattr(network, name) is not None]
            setattr(self, name, sum(times) if times else None)


def with_all_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """A result.json as it is read. One of an earlier release gets the defaults of the fields that came later."""
    network = asdict(NetworkResult("", 0, 0))
    runs = asdict(ProgramRuns(0, 0, None, True))
    result = {**asdict(WarmResult("", "", {})), **stored}
    result["networks"] = {name: {**network, **fields} for name, fields in result["networks"].items()}
    result["program"] = result["program"] and {**runs, **result["program"]}
    return result


class ShapeTable:
    """The outcome of each shape. Every mode reports here, and shapes.csv and all counters follow from it."""

    def __init__(self, path: Path, plans: Sequence[Plan]) -> None:
        self._path = path
        self._axes = list(dict.fromkeys(axis for plan in plans for axis in plan.axes))
        self.first_failure: str | None = None
        # By network: the planned shapes that the cache serves now.
        self.served: dict[str, set[Shape]] = {plan.network: set() for plan in plans}
        # Those that were in the cache before this run, whatever their outcome is called.
        self.cached: dict[str, set[Shape]] = defaultdict(set)
        self._failed: dict[str, set[Shape]] = defaultdict(set)
        # For a cache that can serve more than this run's shapes. Without an entry, only those count as covered.
        self.covers: dict[str, Callable[[Shape], bool]] = {}
        write_text(path, csv_text([["network", *self._axes, "outcome", *_MEASURES, "error"]]))

    def add(self, plan: Plan, shapes: Sequence[Shape], outcome: str, error: str = "", **measures: float) -> None:
        figures = [float(f"{measures[name]:.5g}") if name in measures else None for name in _MEASURES]
        ending = [outcome, *figures, redact(error)]
        rows = ([plan.network, *map(plan.named(shape).get, self._axes), *ending] for shape in shapes)
        # One write for whole rows, so a run that is killed leaves a table that still reads.
        with self._path.open("ab", buffering=0) as table:
            table.write(csv_text(rows).encode(errors="backslashreplace"))
        if outcome in _SERVED_OUTCOMES:
            self.served[plan.network].update(shapes)
        if outcome == "cached":
            self.cached[plan.network].update(shapes)
        if error or outcome == "failed":
            self._failed[plan.network].update(shapes)
        if error and shapes and not self.first_failure:
            where = ", ".join(f"{axis} {size}" for axis, size in plan.named(shapes[0]).items())
            self.first_failure = f"{plan.network} at {where or 'its one shape'}: {error}"

    def skip_cached(self, plan: Plan, is_cached: Callable[[Shape], bool]) -> list[Shape]:
        """Records the shapes that are cached, and returns the others."""
        cached = dict.fromkeys(filter(is_cached, plan))
        self.add(plan, list(cached), "cached")
        self.covers[plan.network] = is_cached
        return [shape for shape in plan if shape not in cached]

    def fill_counters(self, plan: Plan, counts: NetworkResult, *, only_listed: bool) -> None:
        """A run that has `only_listed` the shapes has warmed none."""
        name = plan.network
        covers = self.covers.get(name, self.served[name].__contains__)
        counts.shapes_warmed = 0 if only_listed else len(self.served[name])
        counts.shapes_cached = len(self.cached[name])
        counts.shapes_failed = len(self._failed[name])
        counts.shapes_covered = sum(map(covers, plan.possible_shapes()))
