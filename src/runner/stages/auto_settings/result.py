"""What an auto-settings run found: the fields of its result.json."""

from dataclasses import dataclass, field

LAYOUTS_FILE = "layouts.csv"
SETTINGS_FOLDER = "settings"
SAFE_SETTINGS_FOLDER = "settings_safe"
PLAN_FILES = (LAYOUTS_FILE, SETTINGS_FOLDER, SAFE_SETTINGS_FOLDER)
PREDICTIONS_FILE = "predictions.csv"
CALIBRATION_FILE = "calibration.json"
MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")


def bound_names(figure: str) -> tuple[str, str]:
    """The fields of a figure's range."""
    name, _, unit = figure.rpartition("_")
    return f"{name}_low_{unit}", f"{name}_high_{unit}"


@dataclass
class Layout:
    seq_len: int
    dp: int
    tp: int
    pp: int
    vpp: int
    cp: int
    ep: int
    sp: bool
    mbs: int
    microbatches: int
    zero: int
    recompute: str
    stage_layers: list[int]
    recompute_layers: list[int]
    fits: bool
    # Of the worst stage.
    allocated_gib: float
    reserved_gib: float
    # None where the device has no hardware specifications.
    step_s: float | None = None
    tokens_per_s: float | None = None
    mfu_pct: float | None = None
    device_tokens_per_s: float | None = None
    # For `auto_settings.tokens` and `.price_per_device_hour`.
    days: float | None = None
    cost: float | None = None
    expert_tp: int = 1
    recomputed_modules: list[str] = field(default_factory=list)
    # What is kept in the host's memory (none, optimizer, or weights with it), and how much of that a node needs.
    offload: str = "none"
    host_gib: float = 0.0
    # The ranges that hold four of five runs.
    allocated_low_gib: float | None = None
    allocated_high_gib: float | None = None
    reserved_low_gib: float | None = None
    reserved_high_gib: float | None = None
    step_low_s: float | None = None
    step_high_s: float | None = None


@dataclass
class Deployment:
    # `tp`, `pp` and `ep` are of one replica. The users, the cache's tokens and the throughput are of all together.
    devices: int
    tp: int
    pp: int
    ep: int
    replicas: int
    users: int
    kv_tokens: int
    ttft_ms: float
    tpot_ms: float
    output_tok_s: float
    ttft_low_ms: float = 0.0
    ttft_high_ms: float = 0.0
    tpot_low_ms: float = 0.0
    tpot_high_ms: float = 0.0
    # Of output tokens, with `serving.price_per_device_hour`.
    cost_per_million_tokens: float | None = None
    # By part, on the fullest GPU.
    memory_gib: dict[str, float] = field(default_factory=dict)
    command: str = ""


@dataclass
class Errors:
    """Predictions against measurements. A figure is None where the table measured nothing for it."""

    runs: int
    # By measured column: `runs`, the absolute error's `median_pct`, `p90_pct` and `worst_pct`, and `in_range_pct`.
    columns: dict[str, dict[str, float]] = field(default_factory=dict)
    fits_right_pct: float | None = None
    oom_called_fit_pct: float | None = None
    fit_called_oom_pct: float | None = None
    regret_median_pct: float | None = None
    regret_mean_pct: float | None = None


@dataclass
class AutoSettingsResult:
    # Whether measured runs of this framework on this device stand behind the figures.
    calibrated: bool
    cap_gib: float
    # The cap less the margin.
    limit_gib: float
    parameters: int | None = None
    layouts_priced: int = 0
    layouts_fitting: int = 0
    best: Layout | Deployment | None = None
    # Where the best layout's range of memory passes the cap: the fastest layout whose range does not.
    safe: Layout | None = None
    # The fitting layouts, the best included, whose step is within the best one's range.
    layouts_tied: int = 0
    nearest_miss: Layout | None = None
    # Of the best layout or the nearest miss: each stage's memory by part at its peak, and the step's time by part.
    stages: list[dict[str, float]] = field(default_factory=list)
    time: dict[str, float] = field(default_factory=dict)
    # The best layout in the framework's own words.
    framework_settings: str | None = None
    # The same three for the safe layout. Where there is one, it is the one to use.
    safe_stages: list[dict[str, float]] = field(default_factory=list)
    safe_time: dict[str, float] = field(default_factory=dict)
    safe_settings: str | None = None
    # Overrides, each of which makes something fit, or makes it sure to.
    remedies: list[str] = field(default_factory=list)
    # For `calibrate`, on runs that were left out of the fit.
    errors: Errors | None = None
    calibration: str | None = None
    notes: list[str] = field(default_factory=list)
