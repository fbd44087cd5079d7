"""What one process of a program tells the job. It is plain data, because the job does not import torch."""

from dataclasses import dataclass, field

from ..speedup import Speedup

# In the job's scratch folder. The job makes the first to end the recording, and the second when the program has ended.
STOP = "stop"
GO = "go"
# After a process's name: its notice that it waits to build, its progress, what it printed, and its findings.
NOTICE = ".notice"
EVENTS = ".events"
OUTPUT = ".output"
FINDINGS = ".findings"
# A smaller share of the time in modules is not worth a build.
MIN_SHARE = 0.05


@dataclass(frozen=True)
class Request:
    folder: str
    packages_folder: str
    engine_names: list[str]
    min_speedup: float
    budget_s: float | None
    only_check: bool
    seed: int
    job_pid: int
    precision: str
    speculate: bool
    # The environment in which packages are built, so that their files stay out of the program's caches. None unsets.
    build_variables: dict[str, str | None]


@dataclass
class Buckets:
    sizes: list[int]
    # The padding as a share of the recorded sizes' sum: with these, and with the best 1, 2, 3... buckets.
    waste_pct: float
    waste_pct_by_count: list[float]


@dataclass
class NetworkResult:
    """What became of a job's network or a program's module: an entry of `networks` in result.json."""

    class_name: str
    shapes_planned: int
    # How many shapes `coverage_pct` is a share of: all that the application can send, or else the plan.
    shapes_possible: int
    shapes_warmed: int = 0
    # Of those warmed, how many were in the cache before this run.
    shapes_cached: int = 0
    shapes_failed: int = 0
    # Of those possible, how many the cache serves now.
    shapes_covered: int = 0
    # A first call with nothing cached: for a package, its build and a call.
    cold_call_s: float | None = None
    # A first call in a fresh process after warming: for a package, `runner.load` and a call.
    first_call_s: float | None = None
    # How many times faster the package ran than eager: on the module's recorded calls, or on a job's typical shapes.
    speedup: float | None = None
    # The engine that was kept, or None where eager stays.
    engine: str | None = None
    # Each engine's speed-up, or why it has none.
    engines: dict[str, float | str] = field(default_factory=dict)
    # The precision that the kept engine computes in.
    precision: str = "keep"
    # For each candidate of lower precision, on `calls` recorded calls: the mean `cosine` similarity to eager's outputs,
    # and `top_1`, the share of `answers` that were the same.
    agreement: dict[str, dict[str, float]] = field(default_factory=dict)
    why_eager: str | None = None
    # Where a recorded module lies inside the outermost one, and the sizes that its package serves.
    path: str | None = None
    sizes: str | None = None
    # Its share of the time that a recorded program spent in modules.
    time_pct: float | None = None
    # The graphs that Dynamo needs for the whole plan in one process.
    graphs: int | None = None
    buckets: dict[str, Buckets] = field(default_factory=dict)


@dataclass
class ShapeFinding:
    sizes: list[int]
    calls: int
    is_served: bool
    # From its comparison with eager, if it had one.
    measures: dict[str, float]


@dataclass
class RecordedModule:
    """A module's result, with what the job needs to join it with those of other processes."""

    result: NetworkResult
    seconds: float
    is_outermost: bool
    package: str | None = None
    was_cached: bool = False
    # Whether no earlier run relies on the package.
    is_new: bool = False
    has_gradients_on: bool = False
    # The large calls on which eager is faster, in words.
    eager_where: str | None = None
    axes: list[str] = field(default_factory=list)
    shapes: list[ShapeFinding] = field(default_factory=list)


@dataclass
class Measurement:
    speedup: Speedup = field(default_factory=Speedup)
    # What the packages add to the process's memory, and to its first calls.
    extra_memory_mib: float = 0.0
    first_call_extra_s: float = 0.0
    # The folders of the packages that served a call.
    reached: list[str] = field(default_factory=list)
    was_busy: bool = False
    break_even_calls: int = 0


@dataclass
class Findings:
    error: str | None = None
    # The time in outermost calls, and how many of those spend most of it in packages.
    seconds: float = 0.0
    covered_calls: int = 0
    modules: list[RecordedModule] = field(default_factory=list)
    measured: Measurement = field(default_factory=Measurement)
    threads: int = 1
    budget_used_up: bool = False
    notes: list[str] = field(default_factory=list)
    # Of a module that an engine was tried on.
    device: str | None = None

    def packaged_modules(self) -> list[RecordedModule]:
        return [module for module in self.modules if module.result.engine]
