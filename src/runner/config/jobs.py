"""Composing one job: Hydra picks the groups, values are merged over them as data, and the result is checked."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config import interpolation
from runner.config.catalog import Catalog
from runner.config.composition import LAUNCH_KEYS, Composition, compose
from runner.config.reading import trees
from runner.config.reading.overrides import IMPLIED, SCRIPT_ARGS, Override, program_settings, text_of
from runner.errors import Refused, suggest
from runner.formats import typed
from runner.formats.redaction import with_variables_for_secrets
from runner.formats.run_record import find_run
from runner.stages import JOB_TYPES
from runner.stages.job import Job

# Every section that some stage reads. One that this job's stage does not is still checked for mistakes.
SECTIONS: dict[str, Any] = {
    name: kind
    for job_type in JOB_TYPES.values()
    for name, kind in typed.field_types(job_type).items()
    if dataclasses.is_dataclass(kind)
}
# Where what follows `--` goes, for each stage that runs a program.
ARGS_KEYS = {name: f"{name}.args" for name, kind in SECTIONS.items() if "args" in typed.field_types(kind)}
# These take a run by the names that `show` takes.
_TAKE_A_RUN = ("profile.baseline", "profile.traces", "embed.inputs")
_RUN_NAME = re.compile(r"(latest|[0-9a-f]{8})(/.*)?")
_LATEST = re.compile(r"(\./)?outputs/latest(?=/|$)")


@dataclass(frozen=True)
class Setup:
    """What Hydra's settings ask for around one job or recipe."""

    env_set: dict[str, str] = field(default_factory=dict)
    chdir: bool = False
    callbacks: dict[str, Any] = field(default_factory=dict)
    # All of Hydra's config, which callbacks get.
    hydra: dict[str, Any] = field(default_factory=dict, compare=False)

    def stored(self) -> dict[str, Any]:
        job = {key: value for key, value in (("env_set", self.env_set), ("chdir", self.chdir)) if value}
        block = {key: value for key, value in (("job", job), ("callbacks", self.callbacks)) if value}
        return trees.map_text({"hydra": block}, stored_text) if block else {}


@dataclass(frozen=True)
class Composed:
    job: Job
    # For each setting that was given and has no effect, the reason.
    unread: dict[str, str]
    # The user's job files that went into it, the one named first.
    files: list[Path]
    setup: Setup = field(default_factory=Setup)

    @property
    def name(self) -> str:
        return self.job.name

    def stored(self) -> dict[str, Any]:
        return {**stored_form(self.job), **self.setup.stored()}


@dataclass(frozen=True)
class Draft:
    """A job whose settings are merged, but not yet resolved or checked."""

    job_type: type[Job]
    tree: dict[str, Any]
    given: list[Override]
    composition: Composition

    def with_defaults(self) -> dict[str, Any]:
        return dict(trees.merged(_defaults(self.job_type), self.tree))

    def read(self, key: str) -> str | None:
        """A setting as text, or None if it has no value or waits for one."""
        value = trees.select(self.with_defaults(), key)
        try:
            value = interpolation.resolve({"value": value}, self.with_defaults())["value"]
        except Refused:
            # A mistake in it is reported when the whole job is resolved.
            return None
        return None if value is None else text_of(value)

    def resolve(self, context: Mapping[str, Any]) -> dict[str, Any]:
        """The sections that the stage reads. `context` adds names for `${...}`, such as a recipe's `results`."""
        if needed := [".".join(path) for path, value in trees.leaves(self.tree) if value == trees.MISSING]:
            other_way = ", or your command after --" if needed[0].endswith(".script") else ""
            raise Refused(f"this job needs {needed[0]}: add {needed[0]}=...{other_way}")
        tree = interpolation.resolve(self.tree, {**_defaults(self.job_type), **context})
        tree = trees.map_text(tree, _with_run_found)
        fields = typed.field_types(self.job_type)
        for name in (tree.keys() & SECTIONS.keys()) - fields.keys():
            typed.build(SECTIONS[name], tree[name] or {}, name)
        # A section's heading with nothing under it reads as null.
        empty = {name for name in SECTIONS if tree.get(name) is None}
        return {key: value for key, value in tree.items() if key in fields and key not in empty}

    def finish(self, context: Mapping[str, Any]) -> Composed:
        job = typed.build(self.job_type, self.resolve(context))
        return Composed(job, self.unread(job), self.composition.files)

    def unread(self, job: Job | None) -> dict[str, str]:
        reasons = {}
        for override in self.given:
            section = override.key.partition(".")[0]
            if section in SECTIONS and section not in typed.field_types(self.job_type):
                reasons[override.key] = f"the {self.tree['stage']} stage does not read it"
            elif job and not isinstance(override.value, dict) and (reason := job.why_unread(override.key)):
                reasons[override.key] = reason
        return reasons


def draft_job(
    overrides: list[Override], catalog: Catalog, fallback_name: str = "job", variables: Collection[str] = ()
) -> Draft:
    """Later overrides win. `variables` are names that a recipe refers to, in any of its steps."""
    draft = _merge(overrides, catalog, fallback_name, variables)
    chosen = set(draft.composition.defaults.overrides.override_choices)
    for override in draft.given:
        is_block = isinstance(override.value, dict)
        chosen.update([f"{override.key}.{key}" for key in override.value] if is_block else [override.key])
    for group, option in draft.job_type.implied_groups(draft.read).items():
        # A stored config chooses no option, but names its framework.
        if chosen.isdisjoint([group, f"{group}.framework"]):
            draft = _merge([*overrides, Override(group, option, IMPLIED)], catalog, fallback_name, variables)
    for key, value in draft.job_type.implied_settings(draft.read).items():
        if trees.select(draft.tree, key) is None:
            trees.assign(draft.tree, key, value)
    return draft


def referred_names(values: Any) -> set[str]:
    """The first names in all `${...}` among these. A key that is no setting is the user's variable if it is one."""
    texts = (value for _, value in trees.leaves({"": values}) if isinstance(value, str))
    return {name for text in texts for name in re.findall(r"(?<!\\)\$\{\s*([\w-]+)\s*[.\[}]", text)}


def _merge(overrides: list[Override], catalog: Catalog, fallback_name: str, variables: Collection[str]) -> Draft:
    composition = compose(overrides, catalog)
    tree, given = composition.tree, list(composition.given)
    tree.setdefault("name", typed.escape_interpolation(composition.name or fallback_name))
    for edit in composition.edits:
        if edit.key == SCRIPT_ARGS:
            # Any other stage gets the warning for a section that it does not read.
            key = ARGS_KEYS.get(text_of(tree.get("stage")), min(ARGS_KEYS.values()))
            edit = dataclasses.replace(edit, key=key)
            section = key.partition(".")[0]
            if trees.select(tree, f"{section}.script") == trees.MISSING:
                takes_python = "python" in typed.field_types(SECTIONS[section])
                settings = program_settings(edit.value, takes_python=takes_python)
                if trees.select(tree, f"{section}.python"):
                    settings.pop("python", None)
                edit = Override(section, settings)
            given.append(edit)
        if not edit.removes:
            trees.assign(tree, edit.key, edit.value)
        elif not trees.remove(tree, edit.key) and not trees.remove(_defaults(_job_type(tree)), edit.key):
            raise Refused(f"~{edit.key}: there is no such setting to remove")
    job_type = _job_type(tree)
    _refuse_unknown_keys(tree.keys() - {*variables, *referred_names(tree)}, job_type)
    return Draft(job_type, tree, given, composition)


def _with_run_found(path: trees.KeyPath, text: str) -> str:
    """`latest` is resolved now: when the stage starts, it already points at the new run."""
    if _LATEST.match(text):
        return _LATEST.sub(lambda link: str(Path(link[0]).resolve()), text, 1)
    if ".".join(path[:2]) in _TAKE_A_RUN and _RUN_NAME.fullmatch(text) and not Path(text).exists():
        name, slash, part = text.partition("/")
        return f"{find_run(name)}{slash}{part}"
    return text


def _job_type(tree: Mapping[str, Any]) -> type[Job]:
    if "stage" not in tree:
        _refuse_unknown_keys(tree.keys() - referred_names(tree), Job)
        raise Refused("no job is named: give job=NAME or job=FILE, and in a file `stage:` or `job:`")
    stage = text_of(tree["stage"])
    if stage not in JOB_TYPES:
        raise Refused(f"unknown stage '{stage}'{suggest(stage, JOB_TYPES)}")
    return JOB_TYPES[stage]


def _refuse_unknown_keys(keys: set[str], job_type: type) -> None:
    own = typed.field_types(job_type)
    for key in keys - {*own, *SECTIONS}:
        # Without a stage, any section may be meant.
        sections = [name for name in SECTIONS if name in own or job_type is Job]
        homes = [name for name in reversed(sections) if key in typed.field_types(SECTIONS[name])]
        hint = suggest(key, {*own, *sections, *LAUNCH_KEYS, "job", "recipe"})
        if homes:
            hint = "; did you mean " + " or ".join(f"'{home}.{key}'" for home in homes) + "?"
        raise Refused(f"unknown setting '{key}'{hint}")


def _defaults(job_type: type[Job]) -> dict[str, Any]:
    return {"seed": job_type.seed, **{name: dataclasses.asdict(kind()) for name, kind in SECTIONS.items()}}


def stored_form(job: Job) -> dict[str, Any]:
    """The job as config.yaml holds it: resolved, but with a reference to a variable in place of each secret."""
    return dict(trees.map_text(dataclasses.asdict(job), stored_text))


def stored_text(path: trees.KeyPath, text: str) -> str:
    return with_variables_for_secrets(path, text, typed.escape_interpolation)
