"""A job file or a recipe as data, with its format checked.

A stored config has `${hydra:...}` resolved. Its paths into the first run must lead into the replay's directory.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from runner.config.reading import trees, yaml_files
from runner.config.reading.overrides import Override
from runner.errors import Refused
from runner.formats.files import absolute
from runner.formats.run_record import CONFIG_FILE, LATEST, RECORD_FILE, outputs_root, read_record
from runner.formats.typed import plain

FORMAT = 2
# Format 2 added these keys. A file without them is written as format 1, which keeps its hash.
_KEYS_OF_FORMAT_2 = {"hydra", "subdirs", "search", "batch_size"}
RESOLVER = "replayed_folder"


def read_config_file(path: Path) -> dict[str, Any]:
    return without_format(yaml_files.read_mapping(path), path)


def without_format(mapping: dict[str, Any], path: Path) -> dict[str, Any]:
    version = plain(mapping.pop("format", FORMAT))
    if version not in range(1, FORMAT + 1):
        raise Refused(f"{path} has format {version}, and this release reads formats up to {FORMAT}")
    mapping.update(_with_paths_following(mapping, path))
    return mapping


def config_text(settings: dict[str, Any]) -> str:
    return yaml_files.dump({"format": 2 if settings.keys() & _KEYS_OF_FORMAT_2 else 1, **settings})


def as_overrides(mapping: dict[str, Any], rank: int) -> list[Override]:
    """Nested blocks come first, so that a dotted key refines them wherever it stands."""
    entries = sorted(mapping.items(), key=lambda entry: "." in entry[0])
    return [Override(key.lstrip("+~"), value, rank, removes=key.startswith("~")) for key, value in entries]


def _with_paths_following(stored: dict[str, Any], config: Path) -> dict[str, Any]:
    """Any file but a run's own config comes back as it is."""
    directory = absolute(config).parent
    if config.name != CONFIG_FILE or "points" in stored or not (directory / RECORD_FILE).is_file():
        return stored
    # `outputs/latest` is a link.
    if directory.is_relative_to(outputs_root() / LATEST):
        directory = directory.resolve()
    provenance = read_record(directory).provenance
    started_in = Path(provenance.get("working_dir", "/"))
    references = {}
    # The run itself, and the recipe or the sweep that it is a part of.
    for folder in (directory, *directory.parents):
        # In a run's directory that is also the user's own folder, a path is not known to be the run's.
        if os.path.isfile(folder / RECORD_FILE) and not started_in.is_relative_to(folder):  # noqa: PTH113
            relative = os.path.relpath(folder, started_in)
            references[str(folder)] = _reference(str(folder), folder, directory)
            references[f"{relative}/"] = _reference(relative, folder, directory) + "/"
    if not references:
        return stored
    names = (re.escape(name) + ("" if name.endswith("/") else r"(?![\w.-])") for name in references)
    pattern = re.compile(rf"(?<![\w./-])({'|'.join(names)})")

    def follow(_: trees.KeyPath, text: str) -> str:
        # An earlier step's file that this one reads stays where it is.
        if str(started_in / text) in provenance.get("inputs", {}):
            return text
        return pattern.sub(lambda match: references[match[0]], text)

    return dict(trees.map_text(stored, follow))


def _reference(written: str, folder: Path, directory: Path) -> str:
    # In hexadecimal, since a path may hold any character that has a meaning inside `${...}`.
    facts = json.dumps([written, str(directory), str(directory.relative_to(folder))]).encode().hex()
    return f"${{{RESOLVER}:x{facts}}}"


def replayed_folder(facts: str, output_dir: str | None) -> str:
    """The folder that stands to the new directory as the old folder stood to the old one."""
    written, directory, part = json.loads(bytes.fromhex(facts[1:]))
    if output_dir is None or Path(output_dir).resolve() == Path(directory).resolve():
        # The run is resumed in its own place, or its place is not known yet.
        return str(written)
    return output_dir.removesuffix(f"/{part}")
