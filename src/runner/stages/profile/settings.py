"""The `profile` section."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from runner.formats.consent import ASSUMPTIONS, OTHER_DROPOUT
from runner.formats.tuning_file import CHANGE_NAMES
from runner.formats.typed import Amount, Count, FromZero, Range, require_splittable

_CONSENT = tuple(name for name in ASSUMPTIONS if name in (*CHANGE_NAMES, OTHER_DROPOUT))
ChangeWithConsent: Any = Literal[_CONSENT]


@dataclass(frozen=True)
class DdpSettings:
    # Each of these replaces what the script gives DistributedDataParallel; null leaves that alone.
    find_unused_parameters: bool | None = None
    static_graph: bool | None = None
    gradient_as_bucket_view: bool | None = None
    bucket_cap_mb: int | None = None


@dataclass(frozen=True)
class ProfileSettings:
    # A file or folder to analyse, instead of capturing.
    traces: str | None = None
    # A Python file or module, a shell script or a command. Without it the built-in loop trains the `model` group's.
    script: str | None = None
    # The script's arguments, split as a shell would. What follows `--` on the command line goes here.
    args: str = ""
    # An interpreter, an environment's folder or a conda environment's name. It needs only torch and accelerate.
    python: str | None = None
    # The script runs here, with its `src` first on PYTHONPATH. `script` and `config` are relative to it.
    project_dir: str | None = None
    # A module's class name, for a program with no optimizer: each call of it is one step.
    step_module: str | None = None
    # Variables for the script.
    env: dict[str, str | None] = field(default_factory=dict)
    # A script with its own profiler reads <prefix>_WAIT, _WARMUP, _ACTIVE, _REPEAT and _DIR.
    variable_prefix: str = "PROFILER"
    # With `lerobot`, the script's arguments follow from `config`, `resume` and `recompute_layers`.
    trainer: Literal["any", "lerobot"] = "any"
    # LeRobot's training config: a file, or a name in src/lerobot/configs.
    config: str | None = None
    # A LeRobot checkpoint to go on from, or true for the config's newest.
    resume: bool | str = False
    # Processes on each machine.
    nproc: Count = 1
    # Run the same job on each machine, with its own `machine_rank`.
    machines: Count = 1
    machine_rank: FromZero = 0
    # Where machine 0 is reached.
    main_address: str = "127.0.0.1"
    # A free one if not given.
    port: Count | None = None
    mixed_precision: Literal["no", "fp16", "bf16", "fp8"] = "no"
    ddp: DdpSettings = field(default_factory=DdpSettings)
    # An accelerate config, such as one for FSDP. accelerate's default config is never read.
    accelerate_config: str | None = None
    # Let the script go on after the last window.
    keep_going: bool = False
    # The built-in loop's micro-batch, micro-batches a step, and tokens in a sequence.
    mbs: Count = 4
    microbatches: Count = 1
    seq_len: Annotated[int, Range(2)] = 256
    # Checkpoint the first N layers, or `all`. LeRobot takes only `all` or 0.
    recompute_layers: FromZero | Literal["all"] | None = None
    # What a plan predicted as the peak, for the summary to compare.
    predicted_memory_gib: float | None = None
    # Another profile run's directory, or traces, to compare with.
    baseline: str | None = None
    # Fail if a step is more than this much longer than the baseline's.
    max_regression_pct: Amount | None = None
    # After the profile, try changes on the script, and keep those that are faster and train the same.
    tune: bool = False
    # Consent, as with `exec --allow`. These changes are kept if they are faster, and not only offered.
    allow: list[ChangeWithConsent] = field(default_factory=list)
    # No trial starts that would end later. If not given: 220 s, or 17 starts of the script if they take longer.
    budget_s: float | None = None

    def __post_init__(self) -> None:
        if self.traces and self.script:
            raise ValueError("traces are analysed without running anything: leave out profile.script")
        if self.step_module is not None and not self.step_module.isidentifier():
            raise ValueError(f"step_module must be a class's own name, such as BertModel, not '{self.step_module}'")
        if self.machine_rank >= self.machines:
            raise ValueError(f"machine_rank must be below profile.machines ({self.machines})")
        if self.machines > 1 and self.port is None:
            raise ValueError("port is needed with several machines, since all of them must use the same")
        if (self.port or 0) > 65535:
            raise ValueError(f"port must be at most 65535, not {self.port}")
        if self.max_regression_pct is not None and not self.baseline:
            raise ValueError("max_regression_pct needs a profile.baseline")
        if self.budget_s is not None and self.budget_s <= 0:
            raise ValueError(f"budget_s must be above 0, not {self.budget_s:g}")
        if self.tune and not self.script:
            raise ValueError("tune needs a profile.script")
        if self.tune and (self.keep_going or self.step_module or self.machines > 1):
            raise ValueError("tune needs training on one machine: leave out keep_going, step_module and machines")
        require_splittable(self.args)

    @property
    def world_size(self) -> int:
        return self.nproc * self.machines
