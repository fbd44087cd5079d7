"""What a profile run found: the fields of its result.json."""

from dataclasses import dataclass, field

from runner.traces.snapshots import DeviceMemory

STEPS_FILE = "steps.csv"
RANKS_FILE = "ranks.csv"
KERNELS_FILE = "kernels.csv"
MEMORY_FILE = "memory.csv"
DIFF_FILE = "diff.csv"
OPERATORS_FILE = "operators.csv"
COLLECTIVES_FILE = "collectives.csv"
MODULES_FILE = "modules.csv"
GAPS_FILE = "gaps.csv"
PEAK_FILE = "live_at_peak.csv"
TIMELINE_FILE = "timeline.json"
REPAIRED_FOLDER = "mended"
ANALYSIS_FILES = (
    *(STEPS_FILE, RANKS_FILE, KERNELS_FILE, MEMORY_FILE, DIFF_FILE, OPERATORS_FILE, COLLECTIVES_FILE),
    *(MODULES_FILE, GAPS_FILE, PEAK_FILE, TIMELINE_FILE, REPAIRED_FOLDER),
)
TRACES_FOLDER = "traces"
TRIALS_FILE = "trials.csv"
# Of the script, in one `tune_training` job.
MAX_STARTS = 30


@dataclass
class RankResult:
    rank: int
    steps: int
    # The mean, or None if the trace marks no steps.
    step_us: float | None
    # The next four add up to the span.
    span_us: float
    compute_us: float
    exposed_comm_us: float
    exposed_copy_us: float
    idle_us: float
    comm_us: float
    # None without communication.
    overlap_pct: float | None
    data_loading_pct: float
    # A rank that uses several devices has a row for each.
    device: str | None = None


@dataclass
class Finding:
    kind: str
    share_pct: float
    evidence: str
    advice: str
    # An estimate of the share of the step that the advice can save. Findings are ranked by it.
    saving_pct: float


@dataclass
class Change:
    # "category", "kernel" or "operator".
    kind: str
    name: str
    baseline_us: float
    now_us: float


@dataclass
class TrialResult:
    change: str
    # "kept", "offered", "not faster", "rejected", "failed", "not finished" or "not tried".
    outcome: str
    reason: str
    source: str
    # The share of the step that it was guessed to save.
    expected_pct: float
    # Against the changes that were kept or offered before it, with its 90% interval.
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # How much longer the first steps took, and after how many steps that is made up for.
    start_up_s: float | None = None
    pays_off_steps: int | None = None
    # The file and line at which to make the change by hand.
    place: str | None = None


@dataclass
class TuningResult:
    kept: list[str] = field(default_factory=list)
    # The plain step's time over the tuned one's, with its 90% interval. All are 1 if nothing was kept.
    speedup: float = 1.0
    speedup_low: float = 1.0
    speedup_high: float = 1.0
    plain_step_us: float | None = None
    tuned_step_us: float | None = None
    # The changes that were faster but need consent, and the speed-up with all of them and the kept ones.
    offered: list[str] = field(default_factory=list)
    # What `exec --allow` needs for them.
    allow: list[str] = field(default_factory=list)
    offered_speedup: float = 1.0
    offered_speedup_low: float = 1.0
    offered_speedup_high: float = 1.0
    trials: list[TrialResult] = field(default_factory=list)
    # How often the script was started, with the profile.
    starts: int = 1


@dataclass
class ProfileResult:
    # The file or folder that was analysed.
    traces: str
    world_size: int
    ranks: list[RankResult]
    # False if the traces hold host events only.
    on_device: bool
    # A step's time by category, as the mean over steps and ranks.
    mean_step: dict[str, float]
    straggler: int | None = None
    peak_memory_gib: float | None = None
    # Only from memory snapshots, which have no ranks and no steps.
    peak_reserved_gib: float | None = None
    snapshots: list[DeviceMemory] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    events_mended: int = 0
    events_lost: int = 0
    # Kernels come late in a file, so a cut makes the device look idle. There are no findings then.
    cut_off: bool = False
    # Likewise if many launches have no kernel.
    kernels_missing: bool = False
    # As the trace names it, with its specifications if they are known.
    device_name: str | None = None
    peak_tflops: float | None = None
    memory_gb_s: float | None = None
    # The FLOPs of matrix products, attention and convolutions, over the step's time and that peak.
    mfu_pct: float | None = None
    # The script's own step time, with its 90% interval: from steps without the profiler, over whole periods.
    step_us: float | None = None
    step_low_us: float | None = None
    step_high_us: float | None = None
    steps_timed: int = 0
    # After how many steps the slow ones come back.
    period_steps: int = 1
    # The most that other programs may have added to a step, as a share of it.
    disturbed_pct: float | None = None
    # How much longer a recorded step took than one without the profiler, where the two are alike.
    overhead_pct: float | None = None
    # None if the script ended by itself.
    stopped_at_step: int | None = None
    # How many files the script wrote, which are now in the run's directory, and how many of the user's were put back.
    files_moved: int = 0
    files_put_back: int = 0
    # How many of the script's files the run's directory could not take.
    files_dropped: int = 0
    # A sentence for each reason why the user's files may not be as they were. Earlier releases did not know.
    file_doubts: list[str] | None = None
    # How much longer a step is than the baseline's, with its interval, and what changed most.
    regression_pct: float | None = None
    regression_low_pct: float | None = None
    regression_high_pct: float | None = None
    changes: list[Change] = field(default_factory=list)
    tuning: TuningResult | None = None
    notes: list[str] = field(default_factory=list)
