"""From the command line's arguments, or from a run's directory, to checked work."""

import dataclasses
import shlex
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from runner.config import interpolation
from runner.config.catalog import SUFFIXES, Catalog
from runner.config.launch import Launch, Single, Switches, outline, read_launch_only
from runner.config.reading.overrides import Override, Swept, parse_arguments, text_of
from runner.config.reading.yaml_files import read_config_file
from runner.config.sweeps import Sweep, compose_sweep, load_point, replay_sweep
from runner.errors import Refused
from runner.formats import typed
from runner.formats.files import absolute
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, new_run_path

Work = Single | Sweep


@dataclass(frozen=True)
class Request:
    work: Work
    switches: Switches
    directory: Path
    warnings: list[str]


def read_catalog(arguments: Namespace) -> Catalog:
    config_dir = _folder(arguments.config_dir, "--config-dir")
    config_path = _folder(arguments.config_path, "--config-path")
    catalog = Catalog(config_dir, config_path)
    name = arguments.config_name or "config"
    folder = config_path or config_dir or Path.cwd()
    file = folder / (name if name.endswith(SUFFIXES) else f"{name}.yaml")
    if name == "config" and not (config_path and file.is_file()):
        return catalog
    primary = file if file.is_file() else catalog.file_of(name) or catalog.find("job", str(file))
    return Catalog(config_dir, config_path, primary, () if config_path or config_dir else (f"file://{folder}",))


def read_request(arguments: Namespace) -> Request:
    catalog, overrides = read_catalog(arguments), arguments.overrides
    swept = [override.key for override in overrides if isinstance(override.value, Swept)]
    fixed = [override for override in overrides if not isinstance(override.value, Swept)]
    replayed = _stored_config(fixed, catalog)
    stored = replayed if replayed and "points" in read_config_file(replayed) else None
    if stored or (replayed and replayed != catalog.primary):
        # A stored run has all its settings, and a lab's primary config must not change them.
        catalog = dataclasses.replace(catalog, primary=None)
    if stored:
        overrides = fixed = [override for override in overrides if override.key not in ("job", "recipe")]
    master = read_launch_only(fixed, catalog)
    if stored or arguments.multirun or master.is_multirun:
        if stored:
            sweep = replay_sweep(stored, overrides, catalog)
        else:
            sweep = compose_sweep(overrides, catalog, master, shlex.join(arguments.typed))
        warnings = _no_effect(sweep.unread) + master.warnings
        if "hydra.run.dir" in master.from_shell:
            warnings.append("hydra.run.dir has no effect: a sweep reads hydra.sweep.dir")
        return Request(sweep, master.switches, sweep.directory, warnings)
    if swept:
        raise Refused(f"{swept[0]} has several values: add -m to sweep, or write [a,b] for a list, \"'a,b'\" for text")
    single = outline(overrides, catalog).having("mode", "RUN")
    directory = single.launch.folder("run.dir") or new_run_path(single.name)
    work = single.finish(directory)
    warnings = _no_effect(work.unread) + single.launch.warnings + _only_for_sweeps(single.launch)
    return Request(work, single.launch.switches, directory, warnings)


def load_work(directory: Path) -> Work:
    config = directory / CONFIG_FILE
    stored = read_config_file(config)
    if "points" not in stored:
        return load_point(directory)
    sweep = replay_sweep(config, [], Catalog(), directory)
    if "search" not in stored:
        return sweep
    search = typed.plain(interpolation.resolve(stored["search"], {}))
    again = read_request(parse_arguments(shlex.split(search["command"]))).work
    if not isinstance(again, Sweep) or not again.search:
        raise Refused(f"the files that {directory} was started from no longer name a sweeper")
    return dataclasses.replace(sweep, search=dataclasses.replace(again.search, sweeper=search["sweeper"]))


def _no_effect(unread: dict[str, str]) -> list[str]:
    return [f"{key} has no effect: {reason}" for key, reason in unread.items()]


def _folder(given: str | None, flag: str) -> Path | None:
    if given and not absolute(given).is_dir():
        raise Refused(f"{flag}: {absolute(given)} is not a folder")
    return absolute(given) if given else None


def _stored_config(overrides: list[Override], catalog: Catalog) -> Path | None:
    named = [override for override in overrides if override.key in ("job", "recipe") and override.value is not None]
    path = absolute(text_of(named[-1].value)) if named else catalog.primary
    if path is None or (named and text_of(named[-1].value) in catalog.options(named[-1].key)):
        return None
    config = path / CONFIG_FILE if path.is_dir() else path
    if config.name != CONFIG_FILE or not config.is_file():
        return None
    return config if config.with_name(RECORD_FILE).exists() or "points" in read_config_file(config) else None


def _only_for_sweeps(launch: Launch) -> list[str]:
    """A lab's primary config may hold these for all its commands, so a file gets only a warning."""
    used = {
        "hydra/launcher": launch.plugin("launcher"),
        "hydra/sweeper": launch.plugin("sweeper"),
        "hydra.sweeper.params": launch.hydra["sweeper"].get("params"),
        "objective": launch.switches.objective,
        **{key: key in launch.from_shell for key in ("hydra.sweep.dir", "hydra.sweep.subdir")},
    }
    for key, noun in (("hydra/launcher", "a launcher runs"), ("hydra/sweeper", "a sweeper chooses")):
        if used[key] and key in launch.from_shell:
            raise Refused(f"{noun} the points of a sweep: add -m, also for a single point")
    return [f"{key} has no effect without -m" for key, value in used.items() if value]
