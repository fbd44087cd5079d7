"""What an auto-settings run found: the fields of its result.json."""

from dataclasses import dataclass, field

LAYOUTS_FILE = "layouts.csv"
PREDICTIONS_FILE = "predictions.csv"
CALIBRATION_FILE = "calibration.json"
MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")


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


@dataclass
class Errors:
    """Predictions against measurements. A figure is None where the table measured nothing for it."""

    runs: int
    # By measured column: `runs`, and the absolute error's `median_pct`, `p90_pct` and `worst_pct`.
    columns: dict[str, dict[str, float]] = field(default_factory=dict)
    fits_right_pct: float | None = None
    oom_called_fit_pct: float | None = None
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
    best: Layout | None = None
    nearest_miss: Layout | None = None
    # Of the best layout or the nearest miss: each stage's memory by part at its peak, and the step's time by part.
    stages: list[dict[str, float]] = field(default_factory=list)
    time: dict[str, float] = field(default_factory=dict)
    # The best layout in the framework's own words.
    framework_settings: str | None = None
    # Overrides, each of which makes something fit.
    remedies: list[str] = field(default_factory=list)
    # For `calibrate`, on runs that were left out of the fit.
    errors: Errors | None = None
    calibration: str | None = None
    notes: list[str] = field(default_factory=list)
