"""From the command line's arguments to checked work, and how to launch it."""

import dataclasses
import shlex
from dataclasses import dataclass
from pathlib import Path

from runner.config.catalog import Catalog
from runner.config.jobs import Composed, warnings_for
from runner.config.launch import Switches, read_launch
from runner.config.reading.arguments import Arguments
from runner.config.reading.overrides import SCRIPT_ARGS, Override, parse_override, text_of
from runner.config.work import Sweep, Work, compose_work, name_of, stored_work
from runner.errors import Refused
from runner.formats.files import absolute
from runner.formats.typed import escape_interpolation


@dataclass(frozen=True)
class Request:
    work: Work
    switches: Switches
    # The directory that the user chose, if any.
    directory: Path | None
    warnings: list[str]


def read_catalog(arguments: Arguments) -> Catalog:
    folder = absolute(arguments.config_dir) if arguments.config_dir else None
    if folder and not folder.is_dir():
        raise Refused(f"--config-dir: {folder} is not a folder")
    return Catalog(folder)


def read_request(arguments: Arguments) -> Request:
    catalog = read_catalog(arguments)
    overrides = [*_primary_config(arguments), *_sweeper_params(arguments.overrides), *arguments.overrides]
    by_mode = any(
        override.key == "hydra.mode" and text_of(override.value).upper() == "MULTIRUN" for override in overrides
    )
    work, launch_settings = compose_work([*overrides, *_script_args(arguments)], catalog, arguments.multirun or by_mode)
    first = work.points[0].work if isinstance(work, Sweep) else work
    launch = read_launch(
        launch_settings, catalog, name_of(work), stored_work(first) if isinstance(first, Composed) else {}
    )
    warnings = warnings_for(work.unread) + launch.warnings
    if isinstance(work, Sweep):
        if launch.run_dir:
            warnings.append("hydra.run.dir has no effect: a sweep reads hydra.sweep.dir")
        work = dataclasses.replace(work, launcher=launch.launcher or work.launcher)
        return Request(work, launch.switches, launch.sweep_dir, warnings)
    if launch.launcher:
        raise Refused("a launcher runs the points of a sweep: add -m, also for a single point")
    if launch.sweep_dir:
        warnings.append("hydra.sweep.dir has no effect without -m")
    return Request(work, launch.switches, launch.run_dir, warnings)


def _primary_config(arguments: Arguments) -> list[Override]:
    """Hydra's `--config-path` and `--config-name` name a file to start from, which here is a job file."""
    if not arguments.config_path and arguments.config_name in (None, "config"):
        return []
    name = arguments.config_name or "config"
    folder = absolute(arguments.config_path or arguments.config_dir or ".")
    return [Override("job", str(folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")))]


def _sweeper_params(overrides: list[Override]) -> list[Override]:
    params = [
        override.value
        for override in overrides
        if override.key == "hydra.sweeper.params" and isinstance(override.value, dict)
    ]
    prefix = "hydra.sweeper.params."
    params.append(
        {override.key.removeprefix(prefix): override.value for override in overrides if override.key.startswith(prefix)}
    )
    return [parse_override(f"{key}={text_of(value)}") for given in params for key, value in given.items()]


def _script_args(arguments: Arguments) -> list[Override]:
    if not arguments.script_args:
        return []
    return [Override(SCRIPT_ARGS, escape_interpolation(shlex.join(arguments.script_args)))]
