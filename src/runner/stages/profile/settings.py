"""A profile job's settings, and what can be said of it without running it."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from runner.errors import Refused
from runner.file_protection.journal import JOURNAL_FOLDER, KEPT_FOLDER
from runner.formats.consent import ASSUMPTIONS, OTHER_DROPOUT
from runner.formats.files import absolute
from runner.formats.tuning_file import CHANGE_NAMES, TUNING_FILE
from runner.formats.typed import require_at_least, require_splittable
from runner.stages.job import DETAIL, Job
from runner.stages.profile.capture.accelerate_command import Launch, lerobot_config, plan_launch, script_file
from runner.stages.profile.result import ANALYSIS_FILES, MAX_STARTS, TRACES_FOLDER, TRIALS_FILE, ProfileResult
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.workload.settings import DeviceSettings, GridSettings, ModelSettings, ProfilerSettings

_CONSENT = tuple(name for name in ASSUMPTIONS if name in (*CHANGE_NAMES, OTHER_DROPOUT))
ChangeWithConsent: Any = Literal[_CONSENT]
_FOR_ANY_JOB = ("name", "timeout_s", "stage", "device")
_FOR_ANALYSIS = (*_FOR_ANY_JOB, "profile.traces", "profile.baseline", "profile.max_regression_pct")
_FOR_THE_LOOP = ("model", "shape_grid", "profile.mbs", "profile.microbatches", "profile.seq_len")
_FOR_SCRIPTS = ("profile.args", "profile.python", "profile.project_dir", "profile.keep_going", "profile.step_module")
_FILES_OF_ANALYSIS = (*ANALYSIS_FILES, *TABLE_ANALYSES)
_FILES_OF_CAPTURE = (*_FILES_OF_ANALYSIS, TRACES_FOLDER, JOURNAL_FOLDER, KEPT_FOLDER)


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
    nproc: int = 1
    # Run the same job on each machine, with its own `machine_rank`.
    machines: int = 1
    machine_rank: int = 0
    # Where machine 0 is reached.
    main_address: str = "127.0.0.1"
    # A free one if not given.
    port: int | None = None
    mixed_precision: Literal["no", "fp16", "bf16", "fp8"] = "no"
    ddp: DdpSettings = field(default_factory=DdpSettings)
    # An accelerate config, such as one for FSDP. accelerate's default config is never read.
    accelerate_config: str | None = None
    # Let the script go on after the last window.
    keep_going: bool = False
    # The built-in loop's micro-batch, micro-batches a step, and tokens in a sequence.
    mbs: int = 4
    microbatches: int = 1
    seq_len: int = 256
    # Checkpoint the first N layers, or `all`. LeRobot takes only `all` or 0.
    recompute_layers: int | Literal["all"] | None = None
    # What a plan predicted as the peak, for the summary to compare.
    predicted_memory_gib: float | None = None
    # Another profile run's directory, or traces, to compare with.
    baseline: str | None = None
    # Fail if a step is more than this much longer than the baseline's.
    max_regression_pct: float | None = None
    # After the profile, try changes on the script, and keep those that are faster and train the same.
    tune: bool = False
    # Consent, as with `exec --allow`. These changes are kept if they are faster, and not only offered.
    allow: list[ChangeWithConsent] = field(default_factory=list)
    # No trial starts that would end later. If not given: 220 s, or 17 starts of the script if they take longer.
    budget_s: float | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "nproc", "machines", "port", "mbs", "microbatches")
        require_at_least(self, 2, "seq_len")
        require_at_least(self, 0, "machine_rank", "max_regression_pct")
        if self.recompute_layers != "all":
            require_at_least(self, 0, "recompute_layers")
        if self.traces and self.script:
            raise ValueError("traces are analysed without running anything: leave out profile.script")
        if self.step_module is not None and not self.step_module.isidentifier():
            raise ValueError(
                f"step_module must be a class's own name, such as LlamaForCausalLM, not '{self.step_module}'"
            )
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
            raise ValueError(
                "tune needs a script that trains on one machine: leave out keep_going, step_module, machines"
            )
        require_splittable(self.args)

    @property
    def world_size(self) -> int:
        return self.nproc * self.machines


@dataclass(frozen=True, kw_only=True)
class ProfileJob(Job):
    result_type = ProfileResult
    run_files = (*_FILES_OF_CAPTURE, TUNING_FILE, TRIALS_FILE)

    device: DeviceSettings = field(default_factory=DeviceSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    shape_grid: GridSettings = field(default_factory=GridSettings)
    profiler: ProfilerSettings = field(default_factory=ProfilerSettings)
    profile: ProfileSettings = field(default_factory=ProfileSettings)

    def launch(self, run_dir: Path, port: str) -> Launch:
        return plan_launch(self.profile, self.profiler, self.device, run_dir, port)

    def describe(self) -> list[str]:
        settings, profiler = self.profile, self.profiler
        if settings.traces:
            return [f"analyse {absolute(settings.traces)}"]
        if not (settings.script or self.model.networks or self.model.is_transformer):
            raise Refused("there is nothing to profile: give profile.script, profile.traces or a model")
        # A script may start more ranks itself.
        is_ours_to_start = not settings.script or settings.world_size > 1
        if is_ours_to_start and (beyond := [rank for rank in profiler.ranks or () if rank >= settings.world_size]):
            raise Refused(f"profiler.ranks has {beyond[0]}, but the ranks are 0 to {settings.world_size - 1}")
        machines = {rank // settings.nproc for rank in profiler.ranks or ()}
        if is_ours_to_start and machines and settings.machine_rank not in machines:
            raise Refused("profiler.ranks names no rank of this machine")
        window = f"wait {profiler.wait}, warm up {profiler.warmup}, record {profiler.active}, {profiler.repeat}×"
        steps = f"calls of {settings.step_module}" if settings.step_module and settings.script else "optimizer steps"
        lines = [f"{window}: {profiler.updates_needed} {steps} on {settings.world_size} process(es)"]
        if not settings.script:
            return lines
        if settings.tune:
            lines.append(
                f"The script starts up to {MAX_STARTS} times, and is stopped after a few steps. "
                "Its files are put back each time, but not what it sends elsewhere, such as to a tracking server."
            )
        launch = self.launch(Path("RUN"), str(settings.port or "FREE_PORT"))
        variables = [f"{name}={shlex.quote(value)}" for name, value in launch.variables.items() if value is not None]
        legend = "RUN stands for the run's directory"
        if "FREE_PORT" in launch.command:
            legend += ", FREE_PORT for a port"
        details = [DETAIL + line for line in (legend, *variables, shlex.join(launch.command))]
        return [*lines, *launch.notes, *details]

    def input_files(self) -> dict[str, Path]:
        settings = self.profile
        found: dict[str, Path | None] = {}
        for name in ("traces", "baseline", "accelerate_config"):
            if path := getattr(settings, name):
                found[name] = absolute(path)
        found["script"] = script_file(settings)
        if settings.trainer == "lerobot":
            found["config"] = lerobot_config(settings)
        by_setting = {f"profile.{name}": path for name, path in found.items() if path}
        return by_setting if settings.traces or settings.script else {**by_setting, **self.model.input_files()}

    def own_files(self) -> tuple[str, ...]:
        if self.profile.traces:
            return _FILES_OF_ANALYSIS
        return self.run_files if self.profile.tune else _FILES_OF_CAPTURE

    def why_unread(self, key: str) -> str | None:
        settings = self.profile
        if settings.traces:
            return None if key.startswith(_FOR_ANALYSIS) else "nothing is run when traces are given"
        if not settings.tune and key.startswith(("profile.allow", "profile.budget_s")):
            return "it is for job=tune_training"
        if settings.trainer != "lerobot" and key in ("profile.config", "profile.resume"):
            return "only LeRobot's trainer reads it; a script's own arguments follow --"
        if not settings.script:
            return "the built-in loop does not read it" if key.startswith(_FOR_SCRIPTS) else None
        if key.startswith(_FOR_THE_LOOP) or (key == "profile.recompute_layers" and settings.trainer != "lerobot"):
            return "only the built-in loop (job=profile_model) reads it"
        return None

    def environment(self) -> dict[str, str | None]:
        return self.device.env
