"""A recipe: named steps in order. They and their `${results.<step>.<field>}` are checked before the first starts."""

import dataclasses
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.catalog import Catalog
from runner.config.composition import is_launch_setting
from runner.config.jobs import ARGS_KEYS, Composed, Draft, Setup, draft_job, referred_names, stored_form, stored_text
from runner.config.reading import trees
from runner.config.reading.overrides import SCRIPT_ARGS, SHELL, STEP, Override, as_overrides, text_of
from runner.config.reading.yaml_files import read_config_file
from runner.errors import Refused, refusing, suggest
from runner.formats import typed
from runner.stages.job import Job

MAX_STEPS = 100
_STEP_NAME = re.compile(r"\w[\w-]{0,59}")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*results\b([\w.\[\]-]*)\s*\}")
# Private-use characters stand in for `${` and `}` while everything else is resolved.
_OPEN, _CLOSE = "\ue000", "\ue001"


@dataclass(frozen=True)
class Step:
    name: str
    draft: Draft
    # None if its settings wait for an earlier step's result.
    job: Job | None
    # As config.yaml holds it: resolved, except for those results.
    stored: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    name: str
    # Its own file, and then its steps' job files.
    files: list[Path]
    steps: list[Step]
    unread: dict[str, str]
    # What `${...}` may refer to besides a step's own settings and the results.
    context: dict[str, Any]
    setup: Setup = dataclasses.field(default_factory=Setup)

    def stored(self) -> dict[str, Any]:
        return {"name": self.name, "steps": {step.name: step.stored for step in self.steps}, **self.setup.stored()}

    def compose(self, step: Step, results: Mapping[str, Any]) -> Composed:
        known = trees.map_text(dict(results), lambda _, text: typed.escape_interpolation(text))
        with refusing(f"step '{step.name}'", Refused):
            composed = step.draft.finish({**self.context, "results": known})
        # The recipe has warned of these already.
        return dataclasses.replace(composed, unread={}, setup=Setup(self.setup.env_set))


def read_recipe(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    rest = read_config_file(path)
    steps = rest.pop("steps", None)
    if steps is None and ("stage" in rest or "job" in rest or "defaults" in rest):
        raise Refused(f"{path} is a job: run it with job=, not recipe=")
    if not isinstance(steps, dict) or not steps:
        raise Refused(f"{path} needs `steps:`, with a name and a job for each, as in `warm: {{job: warm_mineru}}`")
    if len(steps) > MAX_STEPS:
        raise Refused(f"{path} has {len(steps)} steps, and the limit is {MAX_STEPS}")
    for name, body in steps.items():
        # The name becomes a folder, and part of a reference.
        if not _STEP_NAME.fullmatch(name):
            raise Refused(f"{path}: a step cannot be named '{name}': use up to 60 letters, digits, _ and -")
        if not isinstance(body, dict):
            raise Refused(f"{path}: step '{name}' must be a mapping, as in {{job: warm_mineru}}")
    return rest, steps


def compose_recipe(path: Path, shell: list[Override], catalog: Catalog, context: dict[str, Any]) -> Recipe:
    """From weakest to strongest: the file's top level, the file's step, the shell, and the shell's `steps.<name>.`."""
    mapping, bodies = read_recipe(path)
    context = {**context, "recipe_dir": typed.escape_interpolation(str(path.parent))}
    name, shared = path.stem, []
    for override in (*as_overrides(mapping, STEP), *shell):
        if override.key == "name":
            name = text_of(override.value)
        elif not is_launch_setting(override):
            shared.append(override)
    aimed = _aimed_at_steps([override for override in shared if override.key.partition(".")[0] == "steps"], bodies)
    shared = [override for override in shared if override.key.partition(".")[0] != "steps"]

    variables = referred_names([bodies, mapping, [override.value for override in shell]])
    steps: list[Step] = []
    given: dict[str, list[Override]] = {}
    for step_name, for_step in aimed.items():
        with refusing(f"step '{step_name}'", Refused):
            given[step_name] = _step_overrides(bodies[step_name], shared, for_step, given)
            draft = draft_job(given[step_name], catalog, step_name, variables)
            steps.append(_check_step(step_name, draft, steps, context))
    files = [path, *(file for step in steps for file in step.draft.composition.files)]
    return Recipe(name, files, steps, _unread(steps, {override.key for override in shared}), context)


def _step_overrides(
    body: dict[str, Any], shared: list[Override], for_step: list[Override], earlier: Mapping[str, list[Override]]
) -> list[Override]:
    written = as_overrides({key: value for key, value in body.items() if key != "extends"}, STEP)
    if "extends" not in body:
        # All that the file gives comes before all that the shell gives.
        return sorted([*shared, *written, *for_step], key=lambda override: override.rank)
    if (base := text_of(body["extends"])) not in earlier:
        raise Refused(f"extends names no earlier step{suggest(base, earlier)}")
    # Its own changes must win, so only a shell override that names this step can replace them.
    return [*earlier[base], *(dataclasses.replace(override, rank=SHELL) for override in written), *for_step]


def _aimed_at_steps(overrides: list[Override], bodies: Mapping[str, Any]) -> dict[str, list[Override]]:
    aimed: dict[str, list[Override]] = {name: [] for name in bodies}
    for override in overrides:
        name, _, key = override.key.removeprefix("steps").lstrip(".").partition(".")
        if name not in aimed:
            raise Refused(f"{override.key}: the recipe has no step '{name}'{suggest(name, aimed)}")
        if key:
            aimed[name].append(dataclasses.replace(override, key=key))
        elif override.removes and len(aimed) > 1:
            del aimed[name]
        elif isinstance(override.value, dict):
            aimed[name] += as_overrides(override.value, override.rank)
        else:
            raise Refused(f"{override.key} needs a setting after it, as in {override.key}.seed=1")
    return aimed


def _check_step(name: str, draft: Draft, earlier: list[Step], context: dict[str, Any]) -> Step:
    if launch := draft.composition.launch:
        raise Refused(f"{launch[0].key} is for the whole recipe, not for one step")
    hidden = _hide_references(draft.tree, {step.name: step.draft.job_type.result_type for step in earlier})
    settings = dataclasses.replace(draft, tree=hidden).resolve(context)
    with_pending = trees.map_text(settings, lambda _, text: typed.Pending(text) if _OPEN in text else text)
    job = typed.build(draft.job_type, with_pending)
    if not isinstance(job, typed.Pending):
        return Step(name, draft, job, stored_form(job))
    stored = trees.map_text(settings, stored_text)
    stored = trees.map_text(stored, lambda _, text: text.replace(_OPEN, "${").replace(_CLOSE, "}"))
    return Step(name, draft, None, {"seed": draft.job_type.seed, **stored})


def _unread(steps: list[Step], shared_keys: set[str]) -> dict[str, str]:
    """A setting for all steps is worth a warning only if none of them reads it."""
    if SCRIPT_ARGS in shared_keys:
        shared_keys = {*shared_keys, *ARGS_KEYS.values()}
    each = {step.name: step.draft.unread(step.job) for step in steps}
    found = {key: "no step reads it" for key in sorted(shared_keys) if all(key in unread for unread in each.values())}
    for name, unread in each.items():
        found.update({f"steps.{name}.{key}": reason for key, reason in unread.items() if key not in shared_keys})
    return found


def _hide_references(tree: dict[str, Any], earlier: Mapping[str, type]) -> dict[str, Any]:
    """The tree with each reference checked against the `earlier` steps' result types, and hidden from OmegaConf."""

    def hide(path: trees.KeyPath, text: str) -> str:
        for match in _REFERENCE.finditer(text):
            if problem := _problem(re.findall(r"[\w-]+", match[1]), earlier):
                raise Refused(f"{'.'.join(path)}: {match[0]} {problem}")
        return _REFERENCE.sub(rf"{_OPEN}results\1{_CLOSE}", text)

    return dict(trees.map_text(tree, hide))


def _problem(parts: list[str], earlier: Mapping[str, type]) -> str | None:
    if len(parts) < 2:
        return "must name a step and a field"
    step, *fields = parts
    if step not in earlier:
        return f"names no earlier step{suggest(step, earlier)}"
    kind: Any = earlier[step]
    for field in fields:
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            options = typing.get_args(kind)
            kind = next((one for one in options if field in getattr(one, "__annotations__", ())), options[0])
        origin = typing.get_origin(kind)
        if origin is dict or (origin is list and field.isdecimal()):
            kind = typing.get_args(kind)[-1]
        elif kind is not Any:
            known = typed.field_types(kind) if isinstance(kind, type) and dataclasses.is_dataclass(kind) else {}
            if field not in known:
                return f"names no field '{field}' of that result{suggest(field, known)}"
            kind = known[field]
    return None
