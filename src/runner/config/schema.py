"""Every setting by its dotted key, from the dataclasses."""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from runner.config.jobs import SECTIONS
from runner.config.launch import Switches
from runner.formats import typed
from runner.stages.job import Job


class Setting(NamedTuple):
    key: str
    owner: type
    field: dataclasses.Field[Any]
    kind: Any

    def choices(self) -> list[str]:
        kinds = (self.kind, *typing.get_args(self.kind))
        words = [word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
        if bool in kinds:
            words += ["true", "false"]
        return words


def all_settings() -> Iterator[Setting]:
    """A part of a key that the user chooses is written NAME, and a place in a list N."""
    for prefix, owner in (("", Job), ("", Switches), *((f"{name}.", kind) for name, kind in SECTIONS.items())):
        yield from _of(owner, prefix)


def _of(owner: Any, prefix: str) -> Iterator[Setting]:
    for field in dataclasses.fields(owner):
        kind, key = typed.field_types(owner)[field.name], prefix + field.name
        part = {dict: "NAME", list: "N"}.get(typing.get_origin(kind))
        if dataclasses.is_dataclass(kind):
            yield from _of(kind, f"{key}.")
        elif part and dataclasses.is_dataclass(inner := typing.get_args(kind)[-1]):
            yield from _of(inner, f"{key}.{part}.")
        else:
            yield Setting(key, owner, field, kind)
