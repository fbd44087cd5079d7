"""Finding the interpreter of another environment."""

import os
import shutil
from pathlib import Path

from runner.errors import Refused
from runner.formats.files import absolute


def conda_environments(name: str) -> list[Path]:
    """Where an environment of this name may be: first the two places in the home folder, then under conda's base."""
    folders = [absolute("~/.conda/envs") / name, absolute("~/anaconda3/envs") / name]
    if conda := os.environ.get("CONDA_EXE") or shutil.which("conda"):
        folders.append(Path(conda).resolve().parents[1] / "envs" / name)
    return folders


def find_python(wanted: str) -> str:
    # Links are not followed: a virtual environment's python is one.
    places = [absolute(wanted), absolute(wanted) / "bin/python"]
    if "/" not in wanted:
        places += [folder / "bin/python" for folder in conda_environments(wanted)]
        if found := shutil.which(wanted):
            places.append(Path(found))
    for place in places:
        if place.is_file() and os.access(place, os.X_OK):
            return str(place)
    raise Refused(f"profile.python: '{wanted}' is no interpreter, environment folder or conda environment")
