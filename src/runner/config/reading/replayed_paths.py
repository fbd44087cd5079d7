"""A stored config has `${hydra:...}` resolved. Its paths into the first run must lead into the replay's directory."""

import json
import os
import re
from pathlib import Path
from typing import Any

from runner.config.reading import trees
from runner.formats.files import absolute
from runner.formats.run_paths import LATEST, outputs_root
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, read_record

RESOLVER = "replayed_folder"


def with_paths_following(stored: dict[str, Any], config: Path) -> dict[str, Any]:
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

    def follow(_: trees.Path, text: str) -> str:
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
