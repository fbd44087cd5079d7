"""What one process of a program tells the job. It is plain data, because the job does not import torch."""

from dataclasses import dataclass, field

# In the job's scratch folder. The job makes the first to end the recording, and the second when the program has ended.
STOP = "stop"
GO = "go"
# After a process's name: its notice that it waits to be tuned, its progress, what it printed, and its findings.
NOTICE = ".notice"
EVENTS = ".events"
OUTPUT = ".output"
FINDINGS = ".findings"
# A smaller share of the time in modules is not worth a build.
MIN_SHARE = 0.05


@dataclass(frozen=True)
class Request:
    """What the job asks of each of the program's processes."""

    packages_folder: str
    engine_names: list[str]
    min_speedup: float
    budget_s: float | None
    only_check: bool
    seed: int
    job_pid: int
    precision: str
    # The environment in which packages are built, so that their files stay out of the program's caches. None unsets.
    build_variables: dict[str, str | None]


@dataclass
class ShapeFinding:
    sizes: list[int]
    calls: int
    is_served: bool
    # From its comparison with eager, if it had one.
    measures: dict[str, float]


@dataclass
class ModuleFinding:
    class_name: str
    seconds: float
    is_outermost: bool
    why_eager: str | None
    shapes_seen: int
    package: str | None = None
    was_cached: bool = False
    # Whether no earlier run relies on the package.
    is_new: bool = False
    has_gradients_on: bool = False
    engine: str | None = None
    speedups: dict[str, float | str] = field(default_factory=dict)
    precision: str = "keep"
    speedup: float | None = None
    agreement: dict[str, dict[str, float]] = field(default_factory=dict)
    # Eager is faster where the product of `size_axes` is this or more.
    large_from: int | None = None
    size_axes: list[str] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)
    shapes: list[ShapeFinding] = field(default_factory=list)


@dataclass
class Findings:
    error: str | None = None
    # The time in outermost calls, and how many of those spend most of it in packages.
    seconds: float = 0.0
    covered_calls: int = 0
    modules: list[ModuleFinding] = field(default_factory=list)
    # The median and the ends of its interval, if the calls were timed with packages.
    speedup: list[float] | None = None
    threads: int = 1
    extra_memory_mib: float = 0.0
    first_call_extra_s: float = 0.0
    budget_used_up: bool = False
    notes: list[str] = field(default_factory=list)
    # Of a module that an engine was tried on.
    device: str | None = None
