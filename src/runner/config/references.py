"""`${results.<step>.<field>}`: checking such references before any step has run."""

import dataclasses
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

from runner.config.reading import trees
from runner.errors import Refused, suggest
from runner.formats import typed

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*results\b([\w.\[\]-]*)\s*\}")
# Private-use characters stand in for `${` and `}` while everything else is resolved.
_OPEN, _CLOSE = "\ue000", "\ue001"


def hide_references(tree: dict[str, Any], earlier: Mapping[str, type]) -> dict[str, Any]:
    """The tree with each reference checked against the `earlier` steps' result types, and hidden from OmegaConf."""

    def hide(path: trees.Path, text: str) -> str:
        for match in _REFERENCE.finditer(text):
            if problem := _problem(re.findall(r"[\w-]+", match[1]), earlier):
                raise Refused(f"{'.'.join(path)}: {match[0]} {problem}")
        return _REFERENCE.sub(rf"{_OPEN}results\1{_CLOSE}", text)

    hidden: dict[str, Any] = trees.map_text(tree, hide)
    return hidden


def mark_pending(tree: dict[str, Any]) -> Any:
    return trees.map_text(tree, lambda _, text: typed.Pending(text) if _OPEN in text else text)


def restore(text: str) -> str:
    return text.replace(_OPEN, "${").replace(_CLOSE, "}")


def _problem(parts: list[str], earlier: Mapping[str, type]) -> str | None:
    if len(parts) < 2:
        return "must name a step and a field"
    step, *fields = parts
    if step not in earlier:
        return f"names no earlier step{suggest(step, earlier)}"
    kind: Any = earlier[step]
    for field in fields:
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        origin = typing.get_origin(kind)
        if origin is dict or (origin is list and field.isdecimal()):
            kind = typing.get_args(kind)[-1]
        elif kind is not Any:
            known = typed.field_types(kind) if isinstance(kind, type) and dataclasses.is_dataclass(kind) else {}
            if field not in known:
                return f"names no field '{field}' of that result{suggest(field, known)}"
            kind = known[field]
    return None
