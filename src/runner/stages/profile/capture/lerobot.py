"""LeRobot's training command: its environment, its config, and the arguments that follow from them."""

import json
import os
import shutil
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from runner.errors import Refused, one_line
from runner.formats.files import absolute, read_text
from runner.stages.profile.settings import ProfileSettings

_CHECKPOINT_CONFIG = "train_config.json"


def find_environment() -> str:
    """The Python beside the first `accelerate`, in the order that the PI05 launcher looks."""
    named = _conda_environments(os.environ.get("LEROBOT_ENV_NAME") or "lerobot")
    active = [Path(prefix)] if (prefix := os.environ.get("CONDA_PREFIX")) else []
    folders = [environment / "bin" for environment in (*named[:2], *active, *named[2:])]
    folders += [Path(found).parent for found in map(shutil.which, ("python", "accelerate")) if found]
    for folder in folders:
        if (folder / "accelerate").is_file() and (folder / "python").is_file():
            return str(folder / "python")
    return sys.executable


def config_file(settings: ProfileSettings) -> Path:
    project = absolute(settings.project_dir or ".")
    if not project.is_dir():
        raise Refused(f"profile.project_dir: {project} is not a folder; give LeRobot's checkout")
    if not settings.config:
        raise Refused("profile.config is needed: a file, or a name in src/lerobot/configs")
    given = project / Path(settings.config).expanduser()
    return given if given.suffix or "/" in settings.config else project / "src/lerobot/configs" / f"{given.name}.yaml"


def arguments(settings: ProfileSettings, updates_needed: int, notes: list[str]) -> list[str]:
    path, done = config_file(settings), 0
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
    try:
        data = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise Refused(f"cannot read {path}: {' '.join(str(error).split())[:300] or one_line(error)}") from error
    if not isinstance(data, dict):
        raise Refused(f"{path} holds no settings")
    return data


def _conda_environments(name: str) -> list[Path]:
    """Where an environment of this name may be: first the two places in the home folder, then under conda's base."""
    folders = [absolute("~/.conda/envs") / name, absolute("~/anaconda3/envs") / name]
    if conda := os.environ.get("CONDA_EXE") or shutil.which("conda"):
        folders.append(Path(conda).resolve().parents[1] / "envs" / name)
    return folders


def find_python(wanted: str) -> str:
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
