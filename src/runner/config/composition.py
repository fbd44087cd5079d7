"""Hydra computes the defaults list. Its configs and the overrides are merged as data, which keeps text as typed."""

import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from runner.config import interpolation
from runner.config.catalog import GROUPS, Catalog, Config, Repository, extended
from runner.config.reading import trees
from runner.config.reading.overrides import FILE, IMPLIED, Override, as_overrides, last_text, quoted, text_of
from runner.config.reading.yaml_files import read_config_file
from runner.errors import Refused, suggest
from runner.formats import typed
from runner.formats.files import shipped

LAUNCH_KEYS = ("dry_run", "background", "objective", "hydra")
# A folder of such a name beside a job file is no config group.
_NEVER_GROUPS = ("stage", "name", "seed", "timeout_s", "recipe", "steps", *LAUNCH_KEYS)
# A user's option of these groups says itself which settings it has.
_PLUGIN_PACKAGES = ("hydra.launcher", "hydra.sweeper", "hydra.callbacks")
_ANY_OTHER = {
    "model": "For any model on the hub or on disk, give model=ORG/NAME or its folder",
    "device": "For any other, run job=measure_device on it, or give device=cuda with device.memory_gib, .peak_tflops, "
    ".memory_gb_s, .node_link_gb_s and .network_gb_s",
}
_EXTRAS = {"submitit": "slurm", "joblib": "joblib", "optuna": "optuna"}


@dataclass(frozen=True)
class Composition:
    # What the files and the groups give. `edits` are still to be applied to it.
    tree: dict[str, Any]
    edits: list[Override]
    # All that the user gave for the job, on the shell or in a file.
    given: list[Override]
    # Hydra's own config with its defaults, and the settings that the user gave for launching.
    hydra: dict[str, Any]
    launch: list[Override]
    # The user's files, the one named first.
    files: list[Path]
    name: str | None
    defaults: DefaultsList
    catalog: Catalog


def compose(overrides: list[Override], catalog: Catalog, *, skip_missing: bool = False) -> Composition:
    """Later overrides win. With `skip_missing`, a group that needs a choice may have none yet."""
    job = last_text(overrides, "job")
    catalog, job_file = _with_job_file(with_search_path(catalog, overrides, catalog.primary), job)
    rest: list[Override] = []
    for index, override in enumerate(overrides):
        # A later choice replaces this one, so the id of an earlier `model=ORG/NAME` must not stay.
        if any(later.key == override.key and is_choice(later, catalog) for later in overrides[index + 1 :]):
            spelled = {override.key: override.value}
        else:
            spelled = catalog.spelled_out(override.key, override.value)
        rest += [replace(override, key=key, value=value) for key, value in spelled.items() if key != "job"]
    chosen = {_choice_key(override.key): override for override in rest if is_choice(override, catalog)}
    words = [_choice_word(key, override) for key, override in chosen.items()]
    if job and not job_file:
        words.append(f"job={quoted(job)}")
    defaults, configs = _defaults_list(tuple(words), catalog, job_file, skip_missing)

    tree: dict[str, Any] = {}
    hydra: dict[str, Any] = {}
    from_files: list[Override] = []
    layers = [(default, configs[str(default.config_path)]) for default in defaults.defaults]
    for index, (default, config) in enumerate(layers):
        replaced = {group for group, choice in chosen.items() if choice.rank != IMPLIED}
        replaced.update(group for _, later in layers[index + 1 :] for group in later.shorthands)
        is_plugin = str(default.config_path).startswith("hydra/") and str(default.package).startswith(_PLUGIN_PACKAGES)
        is_users = config.users_file is not None and not is_plugin
        is_job_option = str(default.config_path).startswith("job/")
        from_files += [Override(group, option, FILE) for group, option in config.shorthands.items()]
        for edit in _as_edits(default, config):
            if config.is_job_file and edit.key.partition(".")[0] in replaced.intersection(GROUPS):
                continue
            if edit.key.partition(".")[0] == "hydra" and not is_users and not is_job_option:
                trees.assign(hydra, edit.key, edit.value, keep_if_missing=True)
            elif is_launch_setting(edit):
                from_files.append(edit)
            else:
                if is_users and not default.package:
                    from_files.append(edit)
                trees.apply(tree, edit.key, edit.value, removes=edit.removes)
    # As in Hydra, only the shell and the file that it names can change the search path.
    for _, config in layers:
        if config.users_file not in (None, job_file, catalog.primary) and _search_path_in(config.data):
            raise Refused(f"{config.users_file}: hydra.searchpath works only in the primary config or the job's file")

    values = [override for override in rest if not is_choice(override, catalog) and not _is_outranked(override, chosen)]
    named_first = [file for file in (job_file, catalog.primary) if file]
    files = [*named_first, *(config.users_file for _, config in reversed(layers) if config.users_file)]
    job_option = defaults.overrides.known_choices.get("job")
    return Composition(
        tree=tree,
        edits=[override for override in values if not is_launch_setting(override)],
        given=[override for override in (*from_files, *chosen.values(), *values) if not is_launch_setting(override)],
        hydra=hydra["hydra"],
        launch=[override for override in (*from_files, *chosen.values(), *values) if is_launch_setting(override)],
        files=list(dict.fromkeys(files)),
        name=job_option if (job and not job_file) or not named_first else named_first[0].stem,
        defaults=defaults,
        catalog=catalog,
    )


def is_launch_setting(override: Override) -> bool:
    return re.split("[./]", override.key)[0] in LAUNCH_KEYS


def is_choice(override: Override, catalog: Catalog) -> bool:
    group = override.key.partition("@")[0]
    if isinstance(override.value, dict) or "." in group or group in _NEVER_GROUPS:
        return False
    return "/" in group or "@" in override.key or catalog.repository.group_exists(group)


def with_search_path(catalog: Catalog, overrides: list[Override], file: Path | None) -> Catalog:
    """The shell's `hydra.searchpath`, or else the file's."""
    written = _search_path_in(read_config_file(file)) if file else None
    for override in overrides:
        if (found := _search_path_in({override.key: override.value})) is not None:
            written = found
    if written is None:
        return catalog
    entries = interpolation.resolve({"searchpath": written}, {})["searchpath"]
    return extended(catalog, *typed.build(list[str], entries, "hydra.searchpath"))


def _search_path_in(data: Any) -> Any:
    if not isinstance(data, dict):
        return None
    block = data.get("hydra")
    return data.get("hydra.searchpath", block.get("searchpath") if isinstance(block, dict) else None)


@functools.lru_cache(maxsize=256)
def _with_job_file(catalog: Catalog, job: str | None) -> tuple[Catalog, Path | None]:
    """The file's own folder comes last, so that nothing in it hides a shipped option."""
    if job is None or catalog.is_job_option(job):
        return catalog, None
    file = catalog.find("job", job)
    return extended(with_search_path(catalog, [], file), f"file://{file.parent}"), file


def _choice_key(key: str) -> str:
    group, _, package = key.partition("@")
    return group if package == group else key


def _choice_word(key: str, choice: Override) -> str:
    if choice.value is None and key in ("hydra/launcher", "hydra/sweeper"):
        raise Refused(f"{key} cannot be removed; {key}=basic is Hydra's own")
    if choice.value is None:
        return f"~{key}"
    if isinstance(choice.value, list):
        option = f"[{','.join(quoted(text_of(item)) for item in choice.value)}]"
    else:
        option = quoted(text_of(choice.value))
    appends = choice.word.startswith("+") and not choice.word.startswith("++")
    # These have an entry in every composition, and a second one would be an error.
    is_listed = key in GROUPS or key.startswith("hydra/")
    return f"{'+' if appends and not is_listed else ''}{key}={option}"


@functools.lru_cache(maxsize=256)
def _defaults_list(
    words: tuple[str, ...], catalog: Catalog, job_file: Path | None, skip_missing: bool
) -> tuple[DefaultsList, dict[str, Config]]:
    repository = Repository(catalog, job_file)
    try:
        parsed = OverridesParser.create().parse_overrides(list(words))
        defaults = create_defaults_list(repository, repository.primary_name, parsed, True, skip_missing)
    except RecursionError as error:
        raise Refused("the defaults lists do not end: a file builds on itself") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        # `+` is never needed.
        if unlisted := re.search(r"No match in the defaults list.\nTo append .*? use \+(.+?)=", str(error)):
            appended = tuple(f"+{word}" if word.startswith(f"{unlisted[1]}=") else word for word in words)
            return _defaults_list(appended, catalog, job_file, skip_missing)
        raise Refused(_one_line(error)) from error
    for unknown in defaults.config_overrides:
        groups = [*GROUPS, *(f"hydra/{group}" for group in ("launcher", "sweeper", "sweeper/sampler"))]
        raise Refused(f"there is no config group '{unknown.key_or_group}'{suggest(unknown.key_or_group, groups)}")
    return defaults, repository.configs


def _one_line(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.lstrip("/").rpartition("/")
        for word, extra in _EXTRAS.items():
            if group.startswith("hydra/") and word in option:
                return f'{group}={option} needs the {extra} extra: pip install ".[{extra}]" in the checkout'
        if error.options and group in _ANY_OTHER:
            # Another number is another model or card, and no typing mistake.
            alike = [known for known in error.options if re.findall(r"\d+", known) == re.findall(r"\d+", option)]
            hint = suggest(option, alike, f"{group}=")
            if "did you mean" in hint:
                return f"unknown {group} '{option}'{hint}"
            return f"unknown {group} '{option}'. {_ANY_OTHER[group]}. The options are {', '.join(error.options)}"
        if error.options:
            return f"unknown {group} '{option}'{suggest(option, error.options, f'{group}=')}"
    text = str(error).partition("Config search path")[0]
    return " ".join(text.split())


def _as_edits(default: ResultDefault, config: Config) -> list[Override]:
    if config.data == {}:
        return []
    if default.package:
        return [Override(default.package, config.data, FILE)]
    if not isinstance(config.data, dict):
        raise Refused(f"{config.users_file or shipped('conf')} must hold `key: value` lines")
    return as_overrides(config.data, FILE)


def _is_outranked(edit: Override, chosen: dict[str, Override]) -> bool:
    """A replayed step holds a whole `device` block, which must not override `device=cpu` from the shell."""
    choice = chosen.get(edit.key.partition(".")[0])
    return choice is not None and choice.rank > edit.rank
