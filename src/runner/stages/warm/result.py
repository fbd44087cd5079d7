"""What a warm run found: the fields of its result.json."""

from dataclasses import asdict, dataclass, field
from typing import Any

from runner.building.recording.findings import NetworkResult
from runner.inject.compiler_hooks.records import Miss

SHAPES_FILE = "shapes.csv"
PROBLEMS_FILE = "conv_problems.txt"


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


@dataclass
class CacheResult:
    # What the program has added.
    files: int
    size_bytes: int
    # What it has found there, if that can be seen, and what it had to compile.
    hits: int | None
    misses: int
    missed: list[Miss]
    folder: str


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
        self.coverage_pct = {
            name: 100 * counts.shapes_covered / counts.shapes_possible for name, counts in self.networks.items()
        }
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
