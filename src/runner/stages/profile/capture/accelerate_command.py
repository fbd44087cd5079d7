"""The `accelerate launch` command and its variables. Nothing is started here, so `dry_run` can print them."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from runner.errors import Refused
from runner.formats.files import absolute
from runner.stages.profile.capture import lerobot
from runner.stages.profile.settings import ProfileSettings
from runner.workload.settings import DeviceSettings, ProfilerSettings

TRACES_FOLDER = "traces"
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_DEFAULT_CONFIG = Path(__file__).with_name("accelerate.yaml")
_RANK_START = Path(__file__).parents[3] / "inject" / "profiling" / "start.py"


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str | None]
    folder: Path
    notes: list[str]


def script_file(settings: ProfileSettings) -> Path | None:
    """None if there is no script, or if it is the name of a module or a command."""
    if not settings.script:
        return None
    path = absolute(settings.project_dir or ".") / Path(settings.script).expanduser()
    # Upstream LeRobot has no profiling script, and needs none.
    if settings.trainer == "lerobot" and path.name == "lerobot_train_profiling.py" and not path.exists():
        plain = path.with_name("lerobot_train.py")
        path = plain if plain.exists() else path
    is_name = re.fullmatch(r"[\w-]+(\.\w+)*", settings.script) and path.suffix not in (".py", ".sh", ".bash")
    return None if is_name and not path.is_file() else path


def plan_launch(
    settings: ProfileSettings, profiler: ProfilerSettings, device: DeviceSettings, run_dir: Path, port: str
) -> Launch:
    folder = absolute(settings.project_dir or ".") if settings.script else Path.cwd()
    if not folder.is_dir():
        raise Refused(f"profile.project_dir: {folder} is not a folder")
    variables, notes = dict(settings.env), list[str]()
    python = sys.executable
    program = []
    if settings.script:
        if settings.python:
            python = lerobot.find_python(settings.python)
        elif settings.trainer == "lerobot":
            python = lerobot.find_environment()
        arguments = lerobot.arguments(settings, profiler.updates_needed, notes) if settings.trainer == "lerobot" else []
        file = script_file(settings)
        if file and file.name != Path(settings.script).name:
            notes.append(f"{Path(settings.script).name} is not there, so LeRobot's own {file.name} is profiled")
        program = [str(file or settings.script), *arguments, *shlex.split(settings.args)]
        for name in ("wait", "warmup", "active", "repeat"):
            variables[f"{settings.variable_prefix}_{name.upper()}"] = str(getattr(profiler, name))
        variables[f"{settings.variable_prefix}_DIR"] = str(run_dir / TRACES_FOLDER)
        if settings.project_dir and (folder / "src").is_dir():
            inherited = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "src"), inherited]))
    command = [python, "-m", "accelerate.commands.launch", *_flags(settings, device, port), str(_RANK_START), *program]
    return Launch(command, variables, folder, notes)


def _devices(settings: ProfileSettings, device: DeviceSettings) -> list[str]:
    """accelerate replaces the user's list of visible devices, so `device.index` must count within that list."""
    indices = range(device.index, device.index + settings.nproc)
    environment = {**os.environ, **device.env, **settings.env}
    name = next((name for name in _VISIBLE_DEVICES if environment.get(name)), None)
    if name is None:
        return list(map(str, indices))
    visible = [entry.strip() for entry in str(environment[name]).split(",")]
    if indices[-1] >= len(visible):
        raise Refused(f"device.index={device.index} needs {indices[-1] + 1} devices, and {name} lists {len(visible)}")
    return [visible[index] for index in indices]


def _flags(settings: ProfileSettings, device: DeviceSettings, port: str) -> list[str]:
    config = absolute(settings.accelerate_config) if settings.accelerate_config else _DEFAULT_CONFIG
    flags = ["--config_file", str(config), "--num_processes", str(settings.world_size)]
    flags += ["--num_machines", str(settings.machines), "--dynamo_backend", "no"]
    if settings.mixed_precision != "no" or not settings.accelerate_config:
        flags += ["--mixed_precision", settings.mixed_precision]
    if device.index:
        flags += ["--gpu_ids", ",".join(_devices(settings, device))]
    if settings.world_size > 1:
        # Also on CPUs: without it accelerate starts a single process.
        flags += [] if settings.accelerate_config else ["--multi_gpu"]
        flags += ["--main_process_ip", settings.main_address, "--main_process_port", port]
    if settings.machines > 1:
        flags += ["--machine_rank", str(settings.machine_rank), "--rdzv_backend", "static", "--same_network"]
    return flags
