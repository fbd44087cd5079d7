"""The `accelerate launch` command and its variables, with the environment and the arguments that LeRobot needs.

Nothing is started here, so `dry_run` can print them.
"""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from runner.errors import Refused, refusing
from runner.formats.files import absolute, read_text
from runner.stages.profile.result import TRACES_FOLDER
from runner.stages.profile.settings import ProfileSettings
from runner.workload.settings import DeviceSettings, ProfilerSettings

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_DEFAULT_CONFIG = Path(__file__).with_name("accelerate.yaml")
_RANK_START = Path(__file__).parents[3] / "inject" / "profiling" / "start.py"
_CHECKPOINT_CONFIG = "train_config.json"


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
            python = _find_python(settings.python)
        elif settings.trainer == "lerobot":
            python = _lerobot_python()
        arguments = _lerobot_flags(settings, profiler.updates_needed, notes) if settings.trainer == "lerobot" else []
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


def _lerobot_python() -> str:
    """The Python beside the first `accelerate`, in the order that the PI05 launcher looks."""
    named = _conda_environments(os.environ.get("LEROBOT_ENV_NAME") or "lerobot")
    active = [Path(prefix)] if (prefix := os.environ.get("CONDA_PREFIX")) else []
    folders = [environment / "bin" for environment in (*named[:2], *active, *named[2:])]
    folders += [Path(found).parent for found in map(shutil.which, ("python", "accelerate")) if found]
    for folder in folders:
        if (folder / "accelerate").is_file() and (folder / "python").is_file():
            return str(folder / "python")
    return sys.executable


def lerobot_config(settings: ProfileSettings) -> Path:
    project = absolute(settings.project_dir or ".")
    if not project.is_dir():
        raise Refused(f"profile.project_dir: {project} is not a folder; give LeRobot's checkout")
    if not settings.config:
        raise Refused("profile.config is needed: a file, or a name in src/lerobot/configs")
    given = project / Path(settings.config).expanduser()
    return given if given.suffix or "/" in settings.config else project / "src/lerobot/configs" / f"{given.name}.yaml"


def _lerobot_flags(settings: ProfileSettings, updates_needed: int, notes: list[str]) -> list[str]:
    path, done = lerobot_config(settings), 0
    if settings.resume:
        path = _checkpoint_config(settings, path)
        progress = path.parents[1] / "training_state" / "training_step.json"
        done = int(_read(progress).get("step", 0)) if progress.exists() else 0
    config = _read(path)
    stamp = f"{datetime.now():%Y%m%d_%H%M%S}"
    words = [f"--config_path={path}", *(["--resume=true"] if settings.resume else [])]
    words += [f"--{name}={config[name]}_{stamp}" for name in ("output_dir", "job_name") if config.get(name)]
    if settings.recompute_layers not in (None, 0, "all"):
        raise Refused("profile.recompute_layers must be `all` or 0 for LeRobot, which checkpoints all layers or none")
    if settings.recompute_layers is not None:
        words.append(f"--policy.gradient_checkpointing={'true' if settings.recompute_layers else 'false'}")
    if isinstance(steps := config.get("steps"), int) and steps < done + updates_needed:
        words.append(f"--steps={done + updates_needed}")
        notes.append(f"the config ends at step {steps}, which is raised to the {done + updates_needed} that are needed")
    return words


def _checkpoint_config(settings: ProfileSettings, config: Path) -> Path:
    """LeRobot resumes only from the config that it saved in the checkpoint."""
    project = absolute(settings.project_dir or ".")
    if isinstance(settings.resume, str):
        places = [project / Path(settings.resume).expanduser()]
    elif config.name == _CHECKPOINT_CONFIG:
        places = [config]
    else:
        output = project / str(_read(config).get("output_dir"))
        # Earlier runs added their time to the name.
        stamped = [folder for folder in output.parent.glob("*") if folder.name.startswith(f"{output.name}_")]
        places = [*sorted(stamped, reverse=True), output]
    folders = (".", "pretrained_model", "checkpoints/last/pretrained_model")
    for place in places:
        for path in (place, *(place / folder / _CHECKPOINT_CONFIG for folder in folders)):
            if path.is_file():
                return path
    raise Refused(f"profile.resume: there is no checkpoint with a {_CHECKPOINT_CONFIG} in {places[-1]}")


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, 2**20)
    with refusing(f"cannot read {path}", ValueError, yaml.YAMLError, RecursionError):
        data = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    if not isinstance(data, dict):
        raise Refused(f"{path} holds no settings")
    return data


def _conda_environments(name: str) -> list[Path]:
    """Where an environment of this name may be: first the two places in the home folder, then under conda's base."""
    folders = [absolute("~/.conda/envs") / name, absolute("~/anaconda3/envs") / name]
    if conda := os.environ.get("CONDA_EXE") or shutil.which("conda"):
        folders.append(Path(conda).resolve().parents[1] / "envs" / name)
    return folders


def _find_python(wanted: str) -> str:
    # Links are not followed: a virtual environment's python is one.
    places = [absolute(wanted), absolute(wanted) / "bin/python"]
    if "/" not in wanted:
        places += [folder / "bin/python" for folder in _conda_environments(wanted)]
        if found := shutil.which(wanted):
            places.append(Path(found))
    for place in places:
        if place.is_file() and os.access(place, os.X_OK):
            return str(place)
    raise Refused(f"profile.python: '{wanted}' is no interpreter, environment folder or conda environment")
