"""A profile job, and what can be said of it without running it."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from runner.errors import Refused
from runner.file_protection.journal import JOURNAL_FOLDER, KEPT_FOLDER
from runner.formats.files import absolute
from runner.formats.tuning_file import TUNING_FILE
from runner.stages.job import DETAIL, Job
from runner.stages.profile.capture.accelerate_command import Launch, lerobot_config, plan_launch, script_file
from runner.stages.profile.result import ANALYSIS_FILES, MAX_STARTS, TRACES_FOLDER, TRIALS_FILE, ProfileResult
from runner.stages.profile.settings import ProfileSettings
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.workload.settings import DeviceSettings, GridSettings, ModelSettings, ProfilerSettings

_FOR_ANY_JOB = ("name", "timeout_s", "stage", "device")
_FOR_ANALYSIS = (*_FOR_ANY_JOB, "profile.traces", "profile.baseline", "profile.max_regression_pct")
_FOR_THE_LOOP = ("model", "shape_grid", "profile.mbs", "profile.microbatches", "profile.seq_len")
_FOR_SCRIPTS = ("profile.args", "profile.python", "profile.project_dir", "profile.keep_going", "profile.step_module")
_FILES_OF_ANALYSIS = (*ANALYSIS_FILES, *TABLE_ANALYSES)
_FILES_OF_CAPTURE = (*_FILES_OF_ANALYSIS, TRACES_FOLDER, JOURNAL_FOLDER, KEPT_FOLDER)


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
        given = {name: getattr(settings, name) for name in ("traces", "baseline", "accelerate_config")}
        found: dict[str, Path | None] = {name: absolute(path) for name, path in given.items() if path}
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
