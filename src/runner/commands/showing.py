"""Hydra's flags that only show something: `--cfg`, `--info`, `--hydra-help` and shell completion."""

import logging
import sys
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from omegaconf import DictConfig

from runner.config import interpolation
from runner.config.composition import compose, is_launch_setting
from runner.config.jobs import stored_text
from runner.config.launch import read_launch
from runner.config.reading import trees, yaml_files
from runner.config.reading.arguments import Arguments
from runner.config.reading.overrides import Swept
from runner.config.request import all_overrides, read_catalog, read_request, stored_work
from runner.config.sweeps import Sweep
from runner.config.work import read_launch_only
from runner.display import terminal
from runner.errors import Refused, suggest
from runner.formats import typed
from runner.formats.files import shipped
from runner.formats.redaction import redact_stored
from runner.runs.hydra_setup import hydra_config


def show_config(arguments: Arguments) -> None:
    """The job's settings are always resolved and checked. Hydra's own are resolved only with `--resolve`."""
    names_work = read_catalog(arguments).primary or not all(map(is_launch_setting, arguments.overrides))
    if arguments.show_config == "hydra" and not names_work:
        settings, hydra = {}, read_launch_only(arguments.overrides, read_catalog(arguments)).hydra
    else:
        request = read_request(arguments)
        settings, hydra = stored_work(request.work), request.work.setup.hydra
        for warning in request.warnings:
            terminal.warn(warning)
        context = request.work.settings if isinstance(request.work, Sweep) else settings
    if arguments.show_config != "job":
        hydra = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
        if arguments.resolve:
            # Hydra knows the number only inside a sweep's point.
            hydra = trees.merged(hydra, {"job": {"num": 0}}) if hydra["job"]["num"] == trees.MISSING else hydra
            hydra = trees.map_text(
                interpolation.resolve({"hydra": hydra}, context if settings else {})["hydra"], stored_text
            )
        else:
            hydra = trees.merged(hydra, {"job": {"env_set": trees.map_text(hydra["job"]["env_set"], stored_text)}})
        settings = {**(settings if arguments.show_config == "all" else {}), "hydra": hydra}
    terminal.output(yaml_files.dump(_select(settings, arguments.package)))


def _select(settings: Any, package: str | None) -> Any:
    for part in package.split(".") if package and package != "_global_" else ():
        known = settings if isinstance(settings, dict) else {}
        if part not in known:
            raise Refused(f"--package: there is no '{part}'{suggest(part, known)}")
        settings = settings[part]
    return settings


class _Loader:
    """The part of Hydra's config loader that `--info` uses."""

    def __init__(self, arguments: Arguments) -> None:
        overrides = [override for override in all_overrides(arguments) if not isinstance(override.value, Swept)]
        if any(override.key == "recipe" for override in overrides):
            raise Refused("--info shows how one job is composed; for a recipe's steps use --cfg job")
        self._composition = compose(overrides, read_catalog(arguments), skip_missing=True)
        self._hydra = read_launch(self._composition, overrides, {"name": self._composition.name or "job"}).hydra

    def compute_defaults_list(self, **_: object) -> Any:
        return self._composition.defaults

    def load_configuration(self, **_: object) -> DictConfig:
        tree = trees.merged({}, self._composition.tree)
        for edit in self._composition.edits:
            trees.apply(tree, edit.key, edit.value, removes=edit.removes)
        shown = trees.map_text(tree, lambda path, text: text if "${" in text else stored_text(path, text))
        return hydra_config(typed.plain(self._hydra), shown)


def show_info(arguments: Arguments) -> None:
    def without_secrets(entry: logging.LogRecord) -> bool:
        entry.msg, entry.args = redact_stored(entry.getMessage()), None
        return True

    logging.getLogger(Hydra.__module__).addFilter(without_secrets)
    loader: Any = _Loader(arguments)
    Hydra("accel-runner", loader).show_info(str(arguments.info), "config", [])


def ask_hydra(arguments: Arguments) -> None:
    """Hand a question about Hydra itself to its own command line."""
    words = [override.word for override in arguments.overrides if override.key in ("install", "uninstall")]
    sys.argv[:] = ["accel-runner", *words, *arguments.hydra_flags]
    hydra.main(str(shipped("conf")), "config", version_base="1.3")(lambda _: None)()
