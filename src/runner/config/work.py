"""What a command asks for: a job, a recipe, or a sweep over either."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.catalog import Catalog
from runner.config.jobs import Composed, draft_job, is_launch_setting, stored_form
from runner.config.reading import trees
from runner.config.reading.job_files import read_config_file
from runner.config.reading.overrides import MAX_POINTS, Choices, Override, text_of
from runner.config.recipes import Recipe, compose_recipe
from runner.errors import Refused
from runner.formats import typed
from runner.formats.redaction import HIDDEN, is_secret_name, redact
from runner.formats.run_record import CONFIG_FILE


@dataclass(frozen=True)
class Point:
    # The swept settings and their values here, as text.
    values: dict[str, str]
    work: Composed | Recipe


@dataclass(frozen=True)
class Sweep:
    name: str
    points: list[Point]
    launcher: dict[str, Any] | None = None

    @property
    def unread(self) -> dict[str, str]:
        first, *others = (point.work.unread for point in self.points)
        return {key: reason for key, reason in first.items() if all(key in unread for unread in others)}


Work = Composed | Recipe | Sweep


def name_of(work: Work) -> str:
    return work.job.name if isinstance(work, Composed) else work.name


def compose_work(overrides: list[Override], catalog: Catalog, multirun: bool) -> tuple[Work, list[Override]]:
    """The work, and the settings that say how to launch it."""
    swept = [override for override in overrides if isinstance(override.value, Choices)]
    if swept and not multirun:
        raise Refused(
            f"{swept[0].key} has several values: add -m to sweep, or write [a,b] for a list or \"'a,b'\" for text"
        )
    if launching := [override.key for override in swept if is_launch_setting(override)]:
        raise Refused(f"{launching[0]} cannot be swept over: it says how the whole sweep is launched")
    source = _source(overrides, catalog)
    if source and source.name == CONFIG_FILE and "points" in read_config_file(source):
        rest = [override for override in overrides if override.key not in ("job", "recipe")]
        return _stored_sweep(source, rest, catalog), [setting for setting in rest if is_launch_setting(setting)]
    if not multirun:
        return _compose_one(overrides, catalog)
    total = math.prod(len(override.value.values) for override in swept)
    if not 0 < total <= MAX_POINTS:
        raise Refused(f"the sweep has {total:,} points; it may have from 1 to {MAX_POINTS:,}")
    points: list[Point] = []
    for values in itertools.product(*(override.value.values for override in swept)):
        picks = iter(values)
        fixed = [
            dataclasses.replace(setting, value=next(picks)) if isinstance(setting.value, Choices) else setting
            for setting in overrides
        ]
        shown = {override.key: _label(override.key, value) for override, value in zip(swept, values, strict=True)}
        try:
            work, launch = _compose_one(fixed, catalog)
        except Refused as refusal:
            raise Refused(f"{about_point(len(points), shown)}: {refusal}") from refusal
        points.append(Point(shown, work))
    names = {name_of(point.work) for point in points}
    return Sweep(names.pop() if len(names) == 1 else "sweep", points), launch


def about_point(index: int, values: dict[str, str]) -> str:
    settings = " ".join(f"{key}={value}" for key, value in values.items())
    return f"point {index} ({settings})" if settings else f"point {index}"


def load_work(directory: Path) -> Work:
    """What a run's directory says is to be done there."""
    return _load(directory / CONFIG_FILE, [], Catalog())


def stored_work(work: Work) -> dict[str, Any]:
    if isinstance(work, Composed):
        return stored_form(work.job)
    if isinstance(work, Recipe):
        return {"name": work.name, "steps": {step.name: step.stored for step in work.steps}}
    launcher = trees.map_text(work.launcher, lambda _, text: redact(text))
    return {"name": work.name, "points": [point.values for point in work.points], "launcher": launcher}


def _compose_one(overrides: list[Override], catalog: Catalog) -> tuple[Composed | Recipe, list[Override]]:
    named = [override.value for override in overrides if override.key == "recipe" and override.value is not None]
    overrides = [override for override in overrides if override.key != "recipe"]
    if not named:
        if aimed := [override.key for override in overrides if override.key.startswith("steps.")]:
            raise Refused(f"{aimed[0]} is for a recipe's step, and no recipe= is given")
        draft = draft_job(overrides, catalog)
        return draft.finish({}), draft.launch
    if any(override.key == "job" for override in overrides):
        raise Refused("give job= or recipe=, not both; steps.<name>.job= changes one step's job")
    recipe = compose_recipe(catalog.find("recipe", text_of(named[-1])), overrides, catalog)
    return recipe, recipe.launch


def _source(overrides: list[Override], catalog: Catalog) -> Path | None:
    for override in reversed(overrides):
        if override.key in ("job", "recipe") and isinstance(override.value, str):
            return catalog.find(override.key, override.value)
    return None


def _load(config: Path, overrides: list[Override], catalog: Catalog) -> Work:
    stored = read_config_file(config)
    if "points" in stored:
        return _stored_sweep(config, overrides, catalog)
    return _compose_one([Override("recipe" if "steps" in stored else "job", str(config)), *overrides], catalog)[0]


def _stored_sweep(config: Path, overrides: list[Override], catalog: Catalog) -> Sweep:
    """A sweep's own config.yaml lists the swept values; each point's settings are in the point's directory."""
    stored = typed.build(_StoredSweep, read_config_file(config), str(config))
    points = []
    for index, values in enumerate(stored.points):
        if clash := [
            override.key for override in overrides if override.key in values or isinstance(override.value, Choices)
        ]:
            raise Refused(f"{clash[0]} cannot change in the replay of a sweep, whose points are fixed")
        work = _load(config.parent / str(index) / CONFIG_FILE, overrides, catalog)
        if isinstance(work, Sweep):
            raise Refused(f"point {index} of {config} is a sweep itself")
        points.append(Point(values, work))
    return Sweep(stored.name, points, stored.launcher)


@dataclass(frozen=True)
class _StoredSweep:
    name: str
    points: list[dict[str, str]]
    launcher: dict[str, Any] | None = None


def _label(key: str, value: Any) -> str:
    return HIDDEN if is_secret_name(key) else redact(text_of(value))
