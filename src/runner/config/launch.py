"""The settings that say how to launch work, not what it is: `dry_run`, `background`, `objective`, and Hydra's own.

They are read first, as the work's outline: that says where it runs, and `${hydra:...}` may then refer to the place.
"""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.utils import env_override

from runner.config import interpolation
from runner.config.catalog import Catalog
from runner.config.composition import Composition, compose, is_launch_setting, with_search_path
from runner.config.jobs import Composed, Setup, draft_job
from runner.config.reading import trees
from runner.config.reading.overrides import SHELL, STEP, Override, as_overrides, last_text, text_of
from runner.config.recipes import Recipe, compose_recipe, read_recipe
from runner.errors import Refused, suggest
from runner.formats import typed
from runner.formats.files import absolute
from runner.formats.redaction import redact_command

_HONOURED = (
    *("hydra.run.", "hydra.sweep.", "hydra.launcher.", "hydra.sweeper.", "hydra.callbacks.", "hydra.mode."),
    *("hydra.job.name.", "hydra.job.chdir.", "hydra.job.env_set.", "hydra.job.env_copy.", "hydra.job.config."),
    "hydra.searchpath.",
)
# These values ask for what the runner does anyway. It has its own log, and stores the config itself.
_ALREADY_SO = {
    "hydra.output_subdir": ["null"],
    "hydra.verbose": ["false"],
    "hydra/job_logging": ["default", "none", "disabled"],
    "hydra/hydra_logging": ["default", "none", "disabled"],
    "hydra/help": ["default"],
    "hydra/hydra_help": ["default"],
}
_PARAMS = "hydra.sweeper.params"
# Mappings whose keys are the user's.
_OPEN = ("hydra.launcher.additional_parameters", _PARAMS, "hydra.job.env_set", "hydra.callbacks")

Single = Composed | Recipe


@dataclass(frozen=True)
class Switches:
    # Check and print the plan, and write nothing.
    dry_run: bool = False
    # Detach once the config is checked.
    background: bool = False
    # The result field that a sweeper such as Optuna's optimises, or a list of several.
    objective: str | list[str] | None = None


@dataclass(frozen=True)
class Launch:
    switches: Switches
    # Hydra's config, with `${...}` left for later.
    hydra: dict[str, Any]
    # The job's settings, which those may refer to.
    context: dict[str, Any]
    from_shell: set[str]
    warnings: list[str]

    def read(self, key: str) -> Any:
        wanted: dict[str, Any] = {}
        trees.assign(wanted, f"hydra.{key}", trees.select(self.hydra, key))
        return trees.select(interpolation.resolve(wanted, {**self.context, "hydra": self.hydra}), f"hydra.{key}")

    def folder(self, key: str) -> Path | None:
        text = typed.build(str, self.read(key) or "", f"hydra.{key}")
        return absolute(text) if text else None

    def plugin(self, key: str) -> dict[str, Any] | None:
        """The launcher or the sweeper with its settings, or None for Hydra's basic one."""
        if str(self.hydra[key].get("_target_")).startswith("hydra._internal.core_plugins."):
            return None
        return dict(typed.plain(self.having("sweeper.params", None).read(key)))

    def having(self, key: str, value: Any) -> "Launch":
        hydra = copy.deepcopy(self.hydra)
        trees.assign(hydra, key, typed.escape_interpolation(value) if isinstance(value, str) else value)
        return dataclasses.replace(self, hydra=hydra)

    @property
    def is_multirun(self) -> bool:
        mode = text_of(self.read("mode")).upper().removeprefix("RUNMODE.")
        if mode not in ("NULL", "RUN", "MULTIRUN"):
            raise Refused(f"hydra.mode cannot be '{text_of(self.read('mode'))}'; choose from RUN, MULTIRUN")
        return mode == "MULTIRUN"

    def setup(self) -> Setup:
        env_set = typed.build(dict[str, str], self.read("job.env_set") or {}, "hydra.job.env_set")
        for name in typed.build(list[str], self.read("job.env_copy") or [], "hydra.job.env_copy"):
            if name not in os.environ:
                raise Refused(f"hydra.job.env_copy: the variable {name} is not set")
            env_set[name] = os.environ[name]
        chdir = typed.build(bool, self.read("job.chdir") or False, "hydra.job.chdir")
        callbacks = typed.build(dict[str, Any], self.read("callbacks") or {}, "hydra.callbacks")
        return Setup(env_set, chdir, callbacks, typed.plain(self.hydra))


@dataclass(frozen=True)
class Outline:
    launch: Launch
    # Takes what `${...}` may refer to besides the work's own settings.
    build: Callable[[dict[str, Any]], Single]

    @property
    def name(self) -> str:
        context = {**self.launch.context, "hydra": self.launch.hydra}
        return typed.build(str, interpolation.resolve({"name": context["name"]}, context)["name"], "name")

    def having(self, key: str, value: Any) -> "Outline":
        return Outline(self.launch.having(key, value), self.build)

    def finish(self, directory: Path) -> Single:
        launch = self.launch.having("runtime.output_dir", str(directory))
        setup = launch.setup()
        with env_override(setup.env_set):
            return dataclasses.replace(self.build({"hydra": launch.hydra}), setup=setup)


def outline(overrides: list[Override], catalog: Catalog) -> Outline:
    recipe = _recipe_file(overrides, catalog)
    rest = [override for override in overrides if override.key != "recipe"]
    if recipe is None:
        if aimed := [override.key for override in rest if override.key.startswith("steps.")]:
            raise Refused(f"{aimed[0]} is for a recipe's step, and no recipe= is given")
        draft = draft_job(rest, catalog)
        return Outline(read_launch(draft.composition, overrides, draft.with_defaults()), draft.finish)
    if catalog.primary:
        raise Refused(f"a recipe takes no primary config such as {catalog.primary}; --config-dir adds only its options")
    if any(override.key == "job" for override in rest):
        raise Refused("give job= or recipe=, not both; steps.<name>.job= changes one step's job")
    launch = read_launch_only(overrides, catalog)
    return Outline(launch, functools.partial(compose_recipe, recipe, rest, with_search_path(catalog, rest, recipe)))


def read_launch_only(overrides: list[Override], catalog: Catalog) -> Launch:
    """It needs no whole job, so a sweep's settings can be read before its points are known."""
    rest = [override for override in overrides if override.key != "recipe"]
    recipe = _recipe_file(overrides, catalog)
    if recipe is None:
        return read_launch(compose(rest, catalog, skip_missing=True), overrides, {})
    for_all_steps, _ = read_recipe(recipe)
    settings = [*as_overrides(for_all_steps, STEP), *rest]
    composition = compose([override for override in settings if is_launch_setting(override)], catalog)
    others = [override for override in settings if not is_launch_setting(override)]
    variables = {override.key: override.value for override in others if override.key.isidentifier()}
    return read_launch(composition, overrides, {"name": typed.escape_interpolation(recipe.stem), **variables})


def _recipe_file(overrides: list[Override], catalog: Catalog) -> Path | None:
    name = last_text(overrides, "recipe")
    return None if name is None else catalog.find("recipe", name)


def read_launch(composition: Composition, overrides: list[Override], context: dict[str, Any]) -> Launch:
    """`overrides` are all that the shell gave. `context` holds the job's settings, or at least its name."""
    switches = {}
    given = []
    for override in composition.launch:
        if override.key.partition(".")[0] == "hydra":
            given += _leaves(override)
        elif not override.key.startswith("hydra") and not override.removes:
            switches[override.key] = override.value
    tree = {"hydra": copy.deepcopy(composition.hydra)}
    name = text_of(context.get("name", "sweep"))
    tree["hydra"]["job"]["name"] = (composition.name or "job") if "hydra" in name else name
    if "max_failure_rate" in tree["hydra"]["sweeper"]:
        # Optuna's default would end the sweep at the first point that fails, as no other sweep here does.
        tree["hydra"]["sweeper"]["max_failure_rate"] = tree["hydra"]["sweeper"]["max_failure_rate"] or 1.0
    for setting in given:
        _apply(tree, setting)
    choices = composition.defaults.overrides.known_choices
    warnings = []
    for key, value in [*((override.key, override.value) for override in given), *choices.items()]:
        if key in _ALREADY_SO and text_of(value).lower() in _ALREADY_SO[key]:
            warnings += [] if value == "default" else [f"{key} has no effect: the runner has its own log and files"]
        elif key in _ALREADY_SO or (key.startswith("hydra.") and not f"{key}.".startswith(_HONOURED)):
            raise Refused(f"{key} is a setting of Hydra's that the runner does not honour; leave it out")
    _fill_in_runtime(tree["hydra"], composition, overrides)
    for source in composition.catalog.repository.get_sources():
        if source.provider == "hydra.searchpath" and not source.available():
            warnings.append(f"hydra.searchpath: there is no {source.full_path()}")
    from_shell = {override.key for override in composition.launch if override.rank == SHELL}
    return Launch(typed.build(Switches, switches), tree["hydra"], context, from_shell, warnings)


def _leaves(override: Override) -> list[Override]:
    if not isinstance(override.value, dict) or f"{override.key}.".startswith(tuple(f"{key}." for key in _OPEN)):
        return [override]
    parts = (Override(f"{override.key}.{key}", value) for key, value in override.value.items())
    return [leaf for part in parts for leaf in _leaves(part)]


def _apply(tree: dict[str, Any], setting: Override) -> None:
    node: Any = tree
    parts = setting.key.split(".")
    for depth, part in enumerate(parts):
        prefix = ".".join(parts[:depth])
        if prefix in _OPEN or not isinstance(node, dict):
            break
        if part not in node:
            raise Refused(f"unknown setting '{prefix}.{part}'{suggest(part, node, f'{prefix}.')}")
        node = node[part]
    else:
        if isinstance(node, dict) and setting.key not in _OPEN:
            raise Refused(f"{setting.key} must be a mapping")
    if setting.key.startswith(f"{_PARAMS}."):
        # The rest of the key is one swept setting's name, dots and all.
        params = tree["hydra"]["sweeper"]["params"] = tree["hydra"]["sweeper"].get("params") or {}
        params[setting.key.removeprefix(f"{_PARAMS}.")] = setting.value
        if setting.removes:
            del params[setting.key.removeprefix(f"{_PARAMS}.")]
    elif setting.removes and any(setting.key.startswith(f"{key}.") for key in _OPEN):
        trees.remove(tree, setting.key)
    else:
        trees.assign(tree, setting.key, setting.value)


def _fill_in_runtime(settings: dict[str, Any], composition: Composition, overrides: list[Override]) -> None:
    typed_words = [override for override in overrides if override.word]
    for_hydra = [override for override in typed_words if override.key.startswith(("hydra.", "hydra/"))]
    for_job = [word for word in typed_words if word not in for_hydra and word.key not in typed.field_types(Switches)]
    style = settings["job"]["config"]["override_dirname"]
    excluded = typed.build(list[str], style["exclude_keys"], "hydra.job.config.override_dirname.exclude_keys")
    named = sorted(_words([word for word in for_job if word.key.partition("@")[0] not in excluded]))
    settings["job"]["override_dirname"] = text_of(style["item_sep"]).join(named).replace("=", text_of(style["kv_sep"]))
    primary = composition.catalog.primary
    settings["job"]["config_name"] = primary.stem if primary else "config"
    settings["overrides"] = {"hydra": _words(for_hydra), "task": _words(for_job)}
    sources = composition.catalog.repository.get_sources()
    settings["runtime"].update(
        version=hydra.__version__,
        version_base="1.3",
        cwd=typed.escape_interpolation(str(Path.cwd())),
        choices=dict(composition.defaults.overrides.known_choices),
        config_sources=[
            {"path": source.path, "schema": source.scheme(), "provider": source.provider} for source in sources
        ],
    )


def _words(overrides: list[Override]) -> list[str]:
    return [typed.escape_interpolation(word) for word in redact_command([override.word for override in overrides])]
