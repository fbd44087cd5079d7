"""A user's job file, or a recipe's step, as a list of overrides."""

from pathlib import Path
from typing import Any

from runner.config.catalog import Catalog
from runner.config.reading import yaml_files
from runner.config.reading.overrides import FILE, Override, text_of
from runner.errors import Refused
from runner.formats.files import shipped
from runner.formats.typed import plain

FORMAT = 1


def read_config_file(path: Path) -> dict[str, Any]:
    mapping = yaml_files.read_mapping(path)
    version = plain(mapping.pop("format", FORMAT))
    if version != FORMAT:
        raise Refused(f"{path} has format {version}, and this release reads format {FORMAT}")
    return mapping


def as_overrides(mapping: dict[str, Any], rank: int) -> list[Override]:
    """Nested blocks come first, so that a dotted key refines them wherever it stands."""
    entries = sorted(mapping.items(), key=lambda entry: "." in entry[0])
    return [Override(key.lstrip("+~"), value, rank, removes=key.startswith("~")) for key, value in entries]


def expand_job(overrides: list[Override], catalog: Catalog) -> tuple[list[Override], list[Path]]:
    """Replace `job=FILE` with the file's content, and so on down. What is left names at most one job, a shipped one."""
    files: list[Path] = []
    while True:
        named = [override for override in overrides if override.key == "job" and override.value is not None]
        overrides = [override for override in overrides if override.key != "job"]
        if not named:
            return overrides, files
        path = _find(text_of(named[-1].value), catalog, beside=files[-1] if files else None)
        if path.parent == shipped("conf") / "job":
            return [Override("job", path.stem, FILE - len(files)), *overrides], files
        if path in files:
            raise Refused(f"{path} builds on itself")
        mapping = read_config_file(path)
        if "steps" in mapping:
            raise Refused(f"{path} is a recipe: run it with recipe=, not job=")
        mapping = {**_from_defaults_list(mapping.pop("defaults", []), path), **mapping}
        overrides = as_overrides(mapping, FILE - len(files)) + overrides
        files.append(path)


def _find(name: str, catalog: Catalog, beside: Path | None) -> Path:
    # In a defaults list a bare name means the file beside it, as in Hydra.
    sibling = beside.with_name(f"{name}.yaml") if beside and "/" not in name else None
    if sibling and sibling != beside and name not in catalog.options("job") and sibling.is_file():
        return sibling
    return catalog.find("job", name)


def _from_defaults_list(entries: Any, path: Path) -> dict[str, Any]:
    """Hydra's way of saying `job: NAME` and `device: NAME`."""
    choices = {}
    for entry in entries if isinstance(entries, list) else [None]:
        if isinstance(entry, dict) and len(entry) == 1:
            ((group, option),) = entry.items()
            choices[group.removeprefix("override ").strip().lstrip("/").partition("@")[0]] = option
        elif not isinstance(entry, str):
            raise Refused(f"{path}: defaults must be a list of a job's name and `group: option` entries")
        elif entry not in ("_self_", "config", "/config"):
            choices["job"] = entry.lstrip("/").removeprefix("job/").partition("@")[0]
    return choices
