"""A job file or a recipe as data, with its format checked."""

from pathlib import Path
from typing import Any

from runner.config.reading import yaml_files
from runner.config.reading.overrides import Override
from runner.config.reading.replayed_paths import with_paths_following
from runner.errors import Refused
from runner.formats.typed import plain

FORMAT = 2
# Format 2 added these keys. A file without them is written as format 1, which keeps its hash.
_KEYS_OF_FORMAT_2 = {"hydra", "subdirs", "search", "batch_size"}


def read_config_file(path: Path) -> dict[str, Any]:
    return without_format(yaml_files.read_mapping(path), path)


def without_format(mapping: dict[str, Any], path: Path) -> dict[str, Any]:
    version = plain(mapping.pop("format", FORMAT))
    if version not in range(1, FORMAT + 1):
        raise Refused(f"{path} has format {version}, and this release reads formats up to {FORMAT}")
    mapping.update(with_paths_following(mapping, path))
    return mapping


def config_text(settings: dict[str, Any]) -> str:
    return yaml_files.dump({"format": 2 if settings.keys() & _KEYS_OF_FORMAT_2 else 1, **settings})


def as_overrides(mapping: dict[str, Any], rank: int) -> list[Override]:
    """Nested blocks come first, so that a dotted key refines them wherever it stands."""
    entries = sorted(mapping.items(), key=lambda entry: "." in entry[0])
    return [Override(key.lstrip("+~"), value, rank, removes=key.startswith("~")) for key, value in entries]
