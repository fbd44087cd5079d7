"""The settings that say how to launch work, not what it is: `dry_run`, `background`, and Hydra's own."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals

from runner.config import interpolation
from runner.config.catalog import Catalog
from runner.config.groups import compose_groups
from runner.config.reading import trees
from runner.config.reading.overrides import Override, text_of
from runner.errors import Refused, suggest
from runner.formats import typed
from runner.formats.files import absolute

# Of Hydra's settings these are read. The others control things that the runner does itself, such as logging.
_READ = (
    "hydra.run.dir",
    "hydra.sweep.dir",
    "hydra.launcher",
    "hydra/launcher",
    "hydra.mode",
    "hydra.sweeper.params",
    "hydra/sweeper",
)
_OPEN = ("hydra.launcher.additional_parameters", "hydra.sweeper.params", "hydra.job.env_set", "hydra.callbacks")


@dataclass(frozen=True)
class Switches:
    # Check and print the plan, and write nothing.
    dry_run: bool = False
    # Detach once the config is checked.
    background: bool = False


@dataclass(frozen=True)
class Launch:
    switches: Switches
    # The directories that the user chose, if any.
    run_dir: Path | None
    sweep_dir: Path | None
    # Hydra's launcher with its settings; None to run points here, one after another.
    launcher: dict[str, Any] | None
    warnings: list[str]


def read_launch(overrides: list[Override], catalog: Catalog, name: str, settings: dict[str, Any]) -> Launch:
    """`settings` are what a directory's `${...}` may refer to."""
    switches = {
        setting.key: setting.value
        for setting in overrides
        if not setting.key.startswith("hydra") and not setting.removes
    }
    given = [setting for override in overrides if override.key.startswith("hydra") for setting in _flattened(override)]
    launch = Launch(typed.build(Switches, switches), None, None, None, [])
    if not given:
        return launch
    choices = {setting.key: text_of(setting.value) for setting in given if "/" in setting.key}
    if choices.get("hydra/sweeper", "basic") != "basic":
        raise Refused("only Hydra's basic sweeper is supported: a run has no single objective for another to optimise")
    tree = {"hydra": compose_groups(choices, catalog)["hydra"]}
    tree["hydra"]["job"]["name"] = typed.escape_interpolation(name)
    for setting in given:
        if setting.key not in choices:
            _refuse_unknown(tree, setting.key)
            trees.assign(tree, setting.key, setting.value)
    setup_globals()
    wanted = {key: tree["hydra"][key] for key in ("run", "sweep", "launcher")}
    wanted["sweep"] = {"dir": wanted["sweep"]["dir"]}
    read = interpolation.resolve({"hydra": wanted}, {**settings, **typed.plain(tree)})["hydra"]
    run_dir, sweep_dir = (absolute(text_of(read[key]["dir"])) if read[key]["dir"] else None for key in ("run", "sweep"))
    basic = read["launcher"]["_target_"].endswith(".BasicLauncher")
    warnings = [
        f"{setting.key} has no effect: the runner does not read it"
        for setting in given
        if not setting.key.startswith(_READ)
    ]
    launcher = None if basic else typed.plain(read["launcher"])
    return dataclasses.replace(launch, run_dir=run_dir, sweep_dir=sweep_dir, launcher=launcher, warnings=warnings)


def _flattened(override: Override) -> list[Override]:
    if not isinstance(override.value, dict) or override.key in _OPEN:
        return [override]
    parts = (Override(f"{override.key}.{key}", value) for key, value in override.value.items())
    return [leaf for part in parts for leaf in _flattened(part)]


def _refuse_unknown(tree: dict[str, Any], key: str) -> None:
    node: Any = tree
    parts = key.split(".")
    for depth, part in enumerate(parts):
        prefix = ".".join(parts[:depth])
        if prefix in _OPEN or not isinstance(node, dict):
            return
        if part not in node:
            raise Refused(f"unknown setting '{prefix}.{part}'{suggest(part, node, f'{prefix}.')}")
        node = node[part]
