"""We stop the script early, so what it does to the user's files is undone: see `formats/journal.py`."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from runner.formats.journal import Journal
from runner.inject.profiling.file_watch import COMMANDS
from runner.inject.variables import FILES_VARIABLE, USERS_MODULES_VARIABLE

# Downloads and compiled kernels stay, since the real training will need them.
_CACHES_AT_HOME = (".cache", ".config", ".triton", ".nv")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "MPLCONFIGDIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR"),
)
_NOTE_COMMAND = "from _accel_runner.inject.profiling.file_watch import run_command; run_command()"


def start_journal(run_dir: Path, project: Path, scratch: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables under which a program tells the journal of its changes."""
    journal = Journal(run_dir)
    journal.start(project)
    caches = [Path.home() / name for name in _CACHES_AT_HOME]
    caches += [Path(environment[name]) for name in _CACHE_VARIABLES if environment.get(name)]
    # The script's own folder is protected wherever it lies.
    folders = [folder for folder in (*caches, Path("/dev")) if not project.resolve().is_relative_to(folder.resolve())]
    ours = [journal.folder, run_dir / "traces", scratch, Path(os.environ[USERS_MODULES_VARIABLE])]
    left_alone = [os.path.realpath(path) for path in (*folders, *ours, Path("/proc"), Path("/sys"))]
    settings = json.dumps([str(run_dir), left_alone, os.path.realpath(tempfile.gettempdir())])
    search_path = environment.get("PATH", os.defpath)
    return {FILES_VARIABLE: settings, "PATH": f"{_write_commands(scratch, search_path)}{os.pathsep}{search_path}"}


def _write_commands(scratch: Path, search_path: str) -> Path:
    folder = scratch / "commands"
    folder.mkdir()
    for name in COMMANDS:
        if real := shutil.which(name, path=search_path):
            note = shlex.join([sys.executable, "-c", _NOTE_COMMAND, name])
            # A wrapper that has dropped our PYTHONPATH gets the plain command.
            is_reached = 'case "$PYTHONPATH" in *inject/startup*)'
            lines = [
                "#!/bin/sh",
                f'{is_reached} {note} "$@" </dev/null || exit;; esac',
                f'exec {shlex.quote(real)} "$@"',
            ]
            (folder / name).write_text("\n".join(lines) + "\n")
            (folder / name).chmod(0o700)
    return folder
