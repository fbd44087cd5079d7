"""Reading and writing job and recipe files, as people save them and within stated limits."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from runner.config.reading import trees
from runner.errors import Refused
from runner.formats.files import absolute, read_text
from runner.formats.redaction import redact
from runner.formats.run_record import CONFIG_FILE, LATEST, RECORD_FILE, outputs_root, read_record
from runner.formats.typed import RawScalar, plain, read_scalar

FORMAT = 2
# Format 2 added these keys. A file without them is written as format 1, which keeps its hash.
_KEYS_OF_FORMAT_2 = {"hydra", "subdirs", "search", "batch_size"}
RESOLVER = "replayed_folder"

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

_NULLS = ("", "~", "null", "Null", "NULL")


def parse(text: str, source: str) -> Any:
    """Lists, dictionaries, text, None, and `RawScalar` for numbers and truth values."""
    try:
        return _Reader(source).read(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "'\\t'" in str(error.problem):
            raise Refused(f"{source}, line {line}: a tab; YAML takes only spaces here") from error
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise Refused(f"{source}, line {line}: broken YAML: {error.problem}{begun}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refused(f"{source}, line {line}: holds a control character, so it is not a YAML file") from error


class _Reader:
    """Builds values from the parser's events, so that parsing stops as soon as a limit is reached."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._deepest = 0

    def read(self, text: str) -> Any:
        self._events = yaml.parse(text, yaml.SafeLoader)
        documents = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent) and (value := self._value(next(self._events), 1)) is not None:
                documents.append(value)
                if len(documents) > 1:
                    raise self._refusal(event, "a second YAML document; a file holds one")
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refusal(event, f"the alias *{event.anchor} has no finished anchor before it")
            value, size, height = self._anchors[str(event.anchor)]
            self._count(event, size, depth + height)
            return value
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._refusal(event, f"the tag {event.tag} is not supported")
        values_before = self._values
        deepest_before = self._deepest
        self._deepest = depth
        self._count(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            bare = event.style is None and event.tag is None
            value = event.value if not bare else None if event.value in _NULLS else read_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - values_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        written: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key in self._until(yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._refusal(key, "a key must be plain text")
            if key.value in lines:
                raise self._refusal(key, f"duplicate key '{key.value}' (first on line {lines[key.value]})")
            lines[key.value] = _line(key)
            value = self._value(next(self._events), depth + 1)
            if key.value != "<<":
                written[key.value] = value
                continue
            for part in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(part, dict):
                    raise self._refusal(key, "<< takes a mapping or a list of them")
                merged.update(part)
        return {**merged, **written}

    def _until(self, end: type) -> Any:
        return iter(lambda: None if isinstance(event := next(self._events), end) else event, None)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if self._values > MAX_VALUES:
            raise self._refusal(event, f"more than {MAX_VALUES:,} values once aliases are expanded, which is the limit")
        if depth > MAX_DEPTH:
            raise self._refusal(event, f"nested deeper than {MAX_DEPTH} levels, which is the limit")

    def _refusal(self, event: Any, problem: str) -> Refused:
        return Refused(redact(f"{self._source}, line {_line(event)}: {problem}"))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if read_scalar(data) != data else '"' if not data.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_spelt(self, data: RawScalar) -> yaml.ScalarNode:
        # Under the tag that PyYAML would guess for it, the text is written bare.
        tag = self.resolve(yaml.ScalarNode, data.text, (True, False))  # type: ignore[no-untyped-call]
        return self.represent_scalar(tag, data.text)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict | list) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)


_Dumper.add_representer(RawScalar, _Dumper.represent_spelt)
_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def read_config_file(path: Path) -> dict[str, Any]:
    return job_settings(parse(read_text(path, MAX_BYTES), str(path)), path)


def job_settings(mapping: Any, path: Path) -> dict[str, Any]:
    """What a job file or a recipe holds, with its format checked and taken out."""
    if not isinstance(mapping, dict):
        raise Refused(f"{path} is empty" if mapping is None else f"{path} must hold `key: value` lines")
    version = plain(mapping.pop("format", FORMAT))
    if version not in range(1, FORMAT + 1):
        raise Refused(f"{path} has format {version}, and this release reads formats up to {FORMAT}")
    return _with_paths_following(mapping, path)


def config_text(settings: dict[str, Any]) -> str:
    return dump({"format": 2 if settings.keys() & _KEYS_OF_FORMAT_2 else 1, **settings})


def _with_paths_following(stored: dict[str, Any], config: Path) -> dict[str, Any]:
    """A stored config has `${hydra:...}` resolved. Its paths into the first run must lead into the replay's directory.

    Any file but a run's own config comes back as it is.
    """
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


def replayed_folder(facts: str, *, _root_: Any) -> str:
    """The folder that stands to the new directory as the old folder stood to the old one."""
    written, directory, part = json.loads(bytes.fromhex(facts[1:]))
    output_dir: str | None = OmegaConf.select(_root_, "hydra.runtime.output_dir")
    if output_dir is None or Path(output_dir).resolve() == Path(directory).resolve():
        # The run is resumed in its own place, or its place is not known yet.
        return str(written)
    return output_dir.removesuffix(f"/{part}")
