"""One job or recipe, in two steps: its outline says where it runs, and `${hydra:...}` may then refer to that."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from runner.config import interpolation
from runner.config.catalog import Catalog
from runner.config.composition import compose, is_launch_setting, with_search_path
from runner.config.jobs import Composed, draft_job, stored_form, stored_text
from runner.config.launch import Launch, read_launch
from runner.config.reading import trees
from runner.config.reading.overrides import Override, last_text
from runner.config.recipes import Recipe, compose_recipe, top_level
from runner.errors import Refused
from runner.formats import typed

Single = Composed | Recipe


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
    settings = [*top_level(recipe), *rest]
    names = [override.value for override in settings if override.key == "name"]
    composition = compose([override for override in settings if is_launch_setting(override)], catalog)
    variables = {
        override.key: override.value
        for override in settings
        if override.key.isidentifier() and not is_launch_setting(override)
    }
    name = names[-1] if names else typed.escape_interpolation(recipe.stem)
    return read_launch(composition, overrides, {**variables, "name": name})


def stored_single(work: Single) -> dict[str, Any]:
    setup = trees.map_text(work.setup.stored(), stored_text)
    if isinstance(work, Composed):
        return {**stored_form(work.job), **setup}
    return {"name": work.name, "steps": {step.name: step.stored for step in work.steps}, **setup}


def _recipe_file(overrides: list[Override], catalog: Catalog) -> Path | None:
    name = last_text(overrides, "recipe")
    return None if name is None else catalog.find("recipe", name)
