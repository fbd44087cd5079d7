"""Where configs come from: Hydra's search path, and job and recipe files from anywhere.

A *job file* is any of the user's configs that is not an option of another group than `job`. It needs no entry for the
shipped groups, and may write `job: NAME` or `device: NAME` among its values. Here that becomes a plain defaults list.
"""

import dataclasses
import functools
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.config.reading import yaml_files
from runner.config.reading.overrides import text_of
from runner.errors import Refused, refusing, suggest
from runner.formats import typed
from runner.formats.files import absolute, read_text, shipped

GROUPS = ("device", "model", "shape_grid", "profiler", "memory")
SUFFIXES = (".yaml", ".yml")
# The primary config where the user names none.
_COMMAND_LINE = "command line"
_GLOBAL = "_global_"
MAX_LOADS = 5000


# Compared by identity, so that what is cached for one command is not used for the next.
@dataclass(frozen=True, eq=False)
class Catalog:
    config_dir: Path | None = None
    config_path: Path | None = None
    # The file that `--config-name` names.
    primary: Path | None = None
    search_path: tuple[str, ...] = ()

    @functools.cached_property
    def repository(self) -> ConfigRepository:
        version.setbase("1.3")
        path = create_config_search_path(f"file://{shipped('conf')}")
        if self.config_path:
            path.prepend("--config-path", f"file://{self.config_path}", SearchPathQuery(provider="main"))
        added = [("--config-dir", f"file://{self.config_dir}")] if self.config_dir else []
        for provider, entry in [*added, *(("hydra.searchpath", entry) for entry in self.search_path)]:
            path.prepend(provider, entry, SearchPathQuery(provider="schema"))
        with refusing("hydra.searchpath", ValueError):
            return ConfigRepository(path)

    def file_of(self, config_path: str) -> Path | None:
        """None if there is no such config, or if it lies in a Python package or in Hydra's `ConfigStore`."""
        source = next((source for source in self.repository.get_sources() if source.is_config(config_path)), None)
        if source is None or source.scheme() != "file":
            return None
        return absolute(source.path) / ConfigSource._normalize_file_name(config_path)

    def options(self, group: str) -> dict[str, Path]:
        if group == "recipe":
            folders = [self.config_dir / group, shipped("recipes")] if self.config_dir else [shipped("recipes")]
            return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}
        files = {name: self.file_of(f"{group}/{name}") for name in self.repository.get_group_options(group)}
        return {name: file for name, file in files.items() if file}

    def spelled_out(self, group: str, name: Any) -> dict[str, Any]:
        """The settings that `group=name` stands for: a model's id or folder, or a part of a device's name."""
        if group not in ("model", "device") or name is None or isinstance(name, dict | list):
            return {group: name}
        text = text_of(name)
        if not text or "${" in text or self.repository.config_exists(f"{group}/{text}"):
            return {group: name}
        if group == "model":
            return {group: "hf", "model.id": text} if "/" in text or absolute(text).exists() else {group: name}
        # Whole parts only: an H20 is no H200.
        parts = "_?".join(re.findall(r"[a-z]+|\d+", text.lower()))
        fitting = [option for option in self.options(group) if re.search(rf"(^|_){parts}(_|$)", option)]
        if len(fitting) > 1 and parts:
            raise Refused(f"device={text} may be {' or '.join(f'device={option}' for option in fitting)}")
        return {group: fitting[0] if len(fitting) == 1 else name}

    def is_job_option(self, name: str) -> bool:
        is_path = name.startswith(("/", ".", "~")) or name.lower().endswith(SUFFIXES)
        return not is_path and self.repository.config_exists(f"job/{name}")

    def find(self, kind: str, name: str) -> Path:
        """The file of a job or recipe, given by name or by path. A run's directory stands for its config.yaml."""
        options = self.options(kind)
        if name in options:
            return options[name]
        path = absolute(name)
        if path.is_dir() and (path / "config.yaml").is_file():
            return path / "config.yaml"
        if path.exists() and not path.is_dir():
            return path
        if "/" in name or name.lower().endswith(SUFFIXES):
            beside = [other.name for other in path.parent.glob("*.y*ml")][:200] if path.parent.is_dir() else []
            hint = suggest(path.name, beside, name.removesuffix(path.name))
            raise Refused(f"there is no {kind} file {path}{hint if 'did you mean' in hint else ''}")
        other = "recipe" if kind == "job" else "job"
        if name in self.options(other):
            raise Refused(f"'{name}' is a {other}; did you mean '{other}={name}'?")
        raise Refused(f"unknown {kind} '{name}'{suggest(name, options)}")


@functools.lru_cache(maxsize=256)
def extended(catalog: Catalog, *entries: str) -> Catalog:
    new = [entry for entry in entries if entry not in catalog.search_path]
    return dataclasses.replace(catalog, search_path=(*catalog.search_path, *new)) if new else catalog


def opening_comments(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    opening = itertools.takewhile(lambda line: line.startswith("#") or not line.strip(), lines)
    return [line[1:].removeprefix(" ") for line in opening if line.strip() and "@package" not in line]


def purpose(path: Path) -> str:
    return next(iter(opening_comments(path)), "").strip()


@dataclass
class Config:
    data: Any
    # None for what Hydra, a plug-in or this package ships.
    users_file: Path | None = None
    is_job_file: bool = False
    # The groups that it chose among its values, as in `device: rocm`.
    shorthands: dict[str, Any] = field(default_factory=dict)


@dataclass
class _GroupChoices:
    """What the files loaded so far have decided about the shipped groups. Nothing else depends on their order.

    Hydra goes through a defaults list backwards, so a file that is loaded earlier wins. It takes one plain entry for a
    group, and then only overrides, until the group is settled.
    """

    # These have their plain entry.
    listed: set[str] = field(default_factory=set)
    # The files that are loaded from now on cannot change these.
    settled: set[str] = field(default_factory=set)

    def admit(self, entry: GroupDefault, group: str, *, is_root: bool) -> GroupDefault | None:
        """The entry as Hydra can take it now, or None if it comes too late. The root only fills gaps."""
        if group in self.settled or (is_root and group in self.listed):
            return None
        is_override = entry.override or group in self.listed
        if not is_override:
            self.listed.add(group)
        return dataclasses.replace(entry, group=f"/{group}", package=None, override=is_override)


class Repository(ConfigRepository):
    """The configs as one composition's defaults list sees them. Hydra gets their `defaults`, and we keep the values."""

    def __init__(self, catalog: Catalog, job_file: Path | None) -> None:
        self.sources = catalog.repository.get_sources()
        self.configs: dict[str, Config] = {}
        self._catalog, self._job_file = catalog, job_file
        self._results: dict[str, ConfigResult | None] = {}
        self._loads = 0
        # Files outside the search path, by the name under which Hydra gets them.
        self._named_files: dict[str, Path] = {}
        self._root = shipped("conf") / "config.yaml"
        self._choices = _GroupChoices()
        self.primary_name = self._name(catalog.primary) if catalog.primary else _COMMAND_LINE

    def config_exists(self, config_path: str) -> bool:
        return config_path == _COMMAND_LINE or config_path in self._named_files or super().config_exists(config_path)

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._loads += 1
        if self._loads > MAX_LOADS:
            raise Refused("the defaults lists do not end: a file builds on itself, or on thousands of others")
        if config_path not in self._results:
            self._results[config_path] = self._load(config_path)
        return self._results[config_path]

    def _load(self, config_path: str) -> ConfigResult | None:
        file = self._named_files.get(config_path) or self._catalog.file_of(config_path)
        if file:
            result = self._read(config_path, file)
        elif config_path == _COMMAND_LINE:
            result = ConfigResult("", "", OmegaConf.create(), {"package": None}, [])
            self.configs[config_path] = Config({})
        elif found := super().load_config(config_path):
            result, data = found, OmegaConf.to_container(found.config, enum_to_str=True)
            if isinstance(data, dict):
                data.pop("defaults", None)
            self.configs[config_path] = Config(data)
        else:
            return None
        self._choices.settled.add(config_path.partition("/")[0])
        if config_path == self.primary_name:
            result.defaults_list = self._primary_entries(result.defaults_list or [])
        return result

    def _primary_entries(self, written: list[InputDefault]) -> list[InputDefault]:
        """The shipped groups come first. The job comes last, unless the primary config has a place for it."""
        entries = [ConfigDefault(path=self._name(self._root)), *(entry for entry in written if not entry.is_override())]
        if not any(entry.is_self() for entry in written):
            entries.append(ConfigDefault(path="_self_"))
        # If it builds on another config, that may have the entry for the job.
        builds_on_others = any(isinstance(entry, ConfigDefault) and not entry.is_self() for entry in written)
        if self._job_file:
            entries.append(ConfigDefault(path=self._name(self._job_file)))
        elif self._catalog.primary and not builds_on_others and "job" not in self._choices.listed:
            entries.append(GroupDefault(group="job"))
            self._choices.listed.add("job")
        return [*entries, *(entry for entry in written if entry.is_override())]

    def _read(self, config_path: str, file: Path) -> ConfigResult:
        text = read_text(file, yaml_files.MAX_BYTES)
        header = ConfigSource._get_header_dict(text[:512])
        data = yaml_files.parse(text, str(file))
        group = config_path.rpartition("/")[0]
        is_job_option = group.partition("/")[0] == "job"
        is_shipped = file.is_relative_to(shipped("conf"))
        if is_job_option or config_path in self._named_files:
            header["package"] = header["package"] or _GLOBAL
        is_job_file = is_job_option or (not group and header["package"] in (None, _GLOBAL))
        if is_job_file and (data is not None or config_path in self._named_files):
            data = yaml_files.job_settings(data, file)
        config = self.configs[config_path] = Config({} if data is None else data)
        if not is_shipped:
            config.users_file, config.is_job_file = file, is_job_file
        entries = self._entries(config.data.pop("defaults", []), file) if isinstance(config.data, dict) else []
        if is_job_file:
            entries = self._admit([*_take_shorthands(config, file, self._catalog), *entries], file, is_job_option)
            self._choices.settled.update(config.shorthands)
        # Hydra wants the overrides last, and the order among them is all that matters.
        entries.sort(key=lambda entry: entry.is_override())
        return ConfigResult("", str(file), OmegaConf.create(), header, entries)

    def _entries(self, written: Any, file: Path) -> list[InputDefault]:
        as_text = typed.build(list[str | dict[str, str | list[str] | None]], written, f"{file}: defaults")
        return self._create_defaults_list(str(file), OmegaConf.create(as_text))

    def _admit(self, written: list[InputDefault], file: Path, is_job_option: bool) -> list[InputDefault]:
        """A job file's entries, without those that an earlier file has overruled."""
        entries = []
        chosen: list[str] = []
        chosen_for_a_job: list[str] = []
        for entry in written:
            found = self._locate(entry, file, is_job_option)
            if isinstance(found, GroupDefault) and (group := _shipped_group(found)):
                if found.value is not None and not found.override:
                    chosen.append(group)
                found = self._choices.admit(found, group, is_root=file == self._root)
            if not found:
                continue
            entries.append(found)
            if _names_a_job(found):
                chosen_for_a_job = list(chosen)
        # What a file chooses beside a job is meant for that job, which must not choose again.
        self._choices.settled.update(chosen_for_a_job)
        return entries

    def _locate(self, entry: InputDefault, file: Path, is_job_option: bool) -> InputDefault | None:
        """An entry may name a job without its group, or a file outside the search path."""
        is_job_entry = isinstance(entry, GroupDefault) and _shipped_group(entry) == "job"
        if isinstance(entry, ConfigDefault) and not entry.is_self():
            name = str(entry.path)
        elif is_job_entry and isinstance(entry, GroupDefault) and isinstance(entry.value, str):
            name = entry.value
        else:
            return entry
        if name == "???" or "${" in name or entry.is_optional():
            return entry
        if name.lstrip("/") == "config" and self._catalog.file_of("config") in (self._root, file):
            return ConfigDefault(path="/config") if self._catalog.file_of("config") == self._root else None
        option = name.lstrip("/").removeprefix("job/")
        if self._catalog.is_job_option(option):
            if is_job_entry and not is_job_option and "job" not in self._choices.listed:
                return GroupDefault(group="job", value=option, override=entry.is_override())
            return ConfigDefault(path=f"/job/{option}", package=_GLOBAL)
        sibling = file.with_name(f"{name}.yaml") if "/" not in name else file
        if sibling != file and sibling.is_file():
            return ConfigDefault(path=f"/{self._name(sibling)}", package=entry.package)
        if is_job_entry or (name.endswith(SUFFIXES) and absolute(name).is_file()):
            return ConfigDefault(path=f"/{self._name(self._catalog.find('job', name))}")
        return entry

    def _name(self, file: Path) -> str:
        name = "accel-runner" if file == self._root else re.sub(r"[^\w.-]", "_", file.name)
        while self._named_files.setdefault(name, file) != file:
            name += "'"
        return name


def _take_shorthands(config: Config, file: Path, catalog: Catalog) -> list[InputDefault]:
    data = config.data
    if "steps" in data:
        raise Refused(f"{file} is a recipe: run it with recipe=, not job=")
    entries: list[InputDefault] = []
    for group in GROUPS:
        if group in data and not isinstance(data[group], dict | list) and "${" not in text_of(data[group]):
            data.update(catalog.spelled_out(group, data[group]))
            option = config.shorthands[group] = data.pop(group)
            entries.append(GroupDefault(group=group, value=None if option is None else text_of(option)))
    if (base := data.pop("job", None)) is not None:
        entries.append(GroupDefault(group="job", value=text_of(base)))
    return entries


def _shipped_group(entry: GroupDefault) -> str | None:
    group = str(entry.group).lstrip("/")
    own_packages = (None, "", _GLOBAL) if group == "job" else (None, group)
    return group if group in (*GROUPS, "job") and entry.package in own_packages else None


def _names_a_job(entry: InputDefault) -> bool:
    if isinstance(entry, GroupDefault):
        return _shipped_group(entry) == "job" and entry.value not in (None, "???")
    return isinstance(entry, ConfigDefault) and str(entry.path).startswith("/job/")
