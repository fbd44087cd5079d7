"""The configs as Hydra's defaults list sees them. Hydra gets each file's `defaults`, and the values stay with us.

A *job file* is any of the user's configs that is not an option of another group than `job`. It needs no entry for the
shipped groups, and may write `job: NAME` or `device: NAME` among its values. Here that becomes a plain defaults list.
"""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.config.catalog import GROUPS, SUFFIXES, Catalog
from runner.config.reading import yaml_files
from runner.config.reading.job_files import without_format
from runner.config.reading.overrides import text_of
from runner.errors import Refused
from runner.formats.files import absolute, read_text, shipped
from runner.formats.typed import RawScalar

# The primary config where the user names none.
_COMMAND_LINE = "command line"
_GLOBAL = "_global_"
MAX_LOADS = 5000


@dataclass
class Config:
    data: Any
    # None for what Hydra, a plug-in or this package ships.
    users_file: Path | None = None
    is_job_file: bool = False
    # The groups that it chose among its values, as in `device: rocm`.
    shorthands: dict[str, Any] = field(default_factory=dict)


class Repository(ConfigRepository):
    """For one composition. Hydra goes through a defaults list backwards, so a file that is loaded earlier wins."""

    def __init__(self, catalog: Catalog, job_file: Path | None) -> None:
        self.sources = catalog.repository.get_sources()
        self.configs: dict[str, Config] = {}
        self._catalog, self._job_file = catalog, job_file
        self._results: dict[str, ConfigResult | None] = {}
        self._loads = 0
        # Files outside the search path, by the name under which Hydra gets them.
        self._named_files: dict[str, Path] = {}
        self._root = shipped("conf") / "config.yaml"
        # The shipped groups that some list has an entry for, and those that a job file can no longer change.
        self._listed: set[str] = set()
        self._settled: set[str] = set()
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
        self._settled.add(config_path.partition("/")[0])
        if config_path == self.primary_name:
            result.defaults_list = self._primary_entries(result.defaults_list or [])
        return result

    def _primary_entries(self, written: list[InputDefault]) -> list[InputDefault]:
        """The shipped groups come first. The job comes last, unless the primary config has a place for it."""
        entries = [ConfigDefault(path=self._name(self._root)), *(entry for entry in written if not entry.is_override())]
        if not any(entry.is_self() for entry in written):
            entries.append(ConfigDefault(path="_self_"))
        if self._job_file:
            entries.append(ConfigDefault(path=self._name(self._job_file)))
        elif self._catalog.primary and not self._builds_on_others(written):
            entries.append(GroupDefault(group="job"))
            self._listed.add("job")
        return [*entries, *(entry for entry in written if entry.is_override())]

    def _builds_on_others(self, written: list[InputDefault]) -> bool:
        """Another file may then have the entry for the job."""
        return "job" in self._listed or any(
            isinstance(entry, ConfigDefault) and not entry.is_self() for entry in written
        )

    def _read(self, config_path: str, file: Path) -> ConfigResult:
        text = read_text(file, yaml_files.MAX_BYTES)
        header, data = ConfigSource._get_header_dict(text[:512]), yaml_files.parse(text, str(file))
        group = config_path.rpartition("/")[0]
        is_job_option, is_shipped = group.partition("/")[0] == "job", file.is_relative_to(shipped("conf"))
        if is_job_option or config_path in self._named_files:
            header["package"] = header["package"] or _GLOBAL
        is_job_file = is_job_option or (not group and header["package"] in (None, _GLOBAL))
        if is_job_file and not isinstance(data, dict) and (data is not None or config_path in self._named_files):
            raise Refused(f"{file} is empty" if data is None else f"{file} must hold `key: value` lines")
        config = self.configs[config_path] = Config({} if data is None else data)
        if not is_shipped:
            config.users_file, config.is_job_file = file, is_job_file
        entries = self._entries(config.data.pop("defaults", []), file) if isinstance(config.data, dict) else []
        if is_job_file:
            entries = self._job_entries(config, entries, file, is_job_option)
        # Hydra wants the overrides last, and the order among them is all that matters.
        entries.sort(key=lambda entry: entry.is_override())
        return ConfigResult("", str(file), OmegaConf.create(), header, entries)

    def _entries(self, written: Any, file: Path) -> list[InputDefault]:
        def as_text(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: as_text(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(as_text, value))
            return value.text if isinstance(value, RawScalar) else value

        if not isinstance(written, list):
            raise Refused(f"{file}: defaults must be a list of configs' names and `group: option` entries")
        return self._create_defaults_list(str(file), OmegaConf.create(as_text(written)))

    def _job_entries(
        self, config: Config, written: list[InputDefault], file: Path, is_job_option: bool
    ) -> list[InputDefault]:
        data = without_format(config.data, file)
        if "steps" in data:
            raise Refused(f"{file} is a recipe: run it with recipe=, not job=")
        for group in GROUPS:
            if group in data and not isinstance(data[group], dict | list) and "${" not in text_of(data[group]):
                config.shorthands[group] = data.pop(group)
        short: list[InputDefault] = [
            GroupDefault(group=group, value=None if option is None else text_of(option))
            for group, option in config.shorthands.items()
        ]
        if (base := data.pop("job", None)) is not None:
            short.append(GroupDefault(group="job", value=text_of(base)))
        entries, chosen, settled = [], set(config.shorthands), set(config.shorthands)
        for entry in (*short, *written):
            found = self._locate(entry, file, is_job_option)
            if isinstance(found, GroupDefault) and (named := _shipped_group(found)):
                if found.value is not None and not found.override:
                    chosen.add(named)
                found = self._once(found, named, is_root=file == self._root)
            if found and _names_a_job(found):
                # What a file chooses beside a job is meant for that job.
                settled |= chosen
            if found:
                entries.append(found)
        self._settled |= settled
        return entries

    def _once(self, entry: GroupDefault, group: str, *, is_root: bool) -> GroupDefault | None:
        """Hydra takes one plain entry for a group, and only overrides that come in time for it."""
        if group in self._settled or (is_root and group in self._listed):
            return None
        is_override = entry.override or group in self._listed
        if not is_override:
            self._listed.add(group)
        return dataclasses.replace(entry, group=f"/{group}", package=None, override=is_override)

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
            if is_job_entry and not is_job_option and "job" not in self._listed:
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


def _shipped_group(entry: GroupDefault) -> str | None:
    group = str(entry.group).lstrip("/")
    own_packages = (None, "", _GLOBAL) if group == "job" else (None, group)
    return group if group in (*GROUPS, "job") and entry.package in own_packages else None


def _names_a_job(entry: InputDefault) -> bool:
    if isinstance(entry, GroupDefault):
        return _shipped_group(entry) == "job" and entry.value not in (None, "???")
    return isinstance(entry, ConfigDefault) and str(entry.path).startswith("/job/")
