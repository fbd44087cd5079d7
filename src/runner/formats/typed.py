"""Plain data into dataclasses, with errors that name the setting. Knows nothing of Hydra or of any one setting."""

import dataclasses
import functools
import math
import re
import shlex
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from runner.errors import Refused, suggest
from runner.formats.redaction import HIDDEN, is_secret

T = TypeVar("T")

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DIGITS = r"[0-9]{1,40}(_[0-9]{1,40}){0,20}"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_FRACTION = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclasses.dataclass(frozen=True)
class RawScalar:
    """A scalar with the text it was read from, so that a text setting gets `no`, `010` or `1e-4` as written."""

    value: bool | int | float
    text: str


class Range(NamedTuple):
    """The annotation of a number that has bounds."""

    lowest: float
    most: float = math.inf


Count = Annotated[int, Range(1)]
FromZero = Annotated[int, Range(0)]
Amount = Annotated[float, Range(0)]


class Pending(str):
    """Text with a part that is not known yet, such as an earlier step's result. It passes for any type."""


def read_scalar(text: str) -> RawScalar | str:
    """Unquoted text as the number or truth value that it spells. Unlike YAML 1.1, 010 is ten and 1:30 is text."""
    if text.lower() in _TRUTH:
        return RawScalar(_TRUTH[text.lower()], text)
    if _WHOLE.fullmatch(text):
        return RawScalar(int(text), text)
    return RawScalar(float(text), text) if _FRACTION.fullmatch(text) else text


def plain(data: Any) -> Any:
    if isinstance(data, RawScalar):
        return data.value
    if isinstance(data, Mapping):
        return {key: plain(value) for key, value in data.items()}
    return [plain(item) for item in data] if isinstance(data, list) else data


@functools.cache
def field_types(kind: type, with_ranges: bool = False) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=with_ranges)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def build(kind: type[T], data: Any, path: str = "") -> T:
    """A dataclass may check itself in `__post_init__`: its ValueError starts with the field's name."""
    return typing.cast(T, _convert(kind, data, path))


def _convert(kind: Any, data: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or isinstance(data, Pending):
        return plain(data)
    if origin in (types.UnionType, typing.Union):
        return _convert(_alternative(kind, data, path), data, path)
    if origin is Annotated:
        number = _convert(arguments[0], data, path)
        if number < arguments[1].lowest:
            raise Refused(f"{path} must be at least {arguments[1].lowest}, not {number}")
        if number > arguments[1].most:
            raise Refused(f"{path} must be at most {arguments[1].most:,}")
        return number
    if origin is Literal:
        word = _convert(str, data, path)
        if word not in arguments:
            raise Refused(f"{path} cannot be '{word}'{suggest(word, arguments)}")
        return word
    if kind in (int, float, bool) and isinstance(data, str):
        data = read_scalar(data)
    if not _accepts(kind, data):
        raise _wrong_type(kind, data, path)
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind, data, path)
    if origin is list:
        return [_convert(arguments[0], item, f"{path}.{index}") for index, item in enumerate(data)]
    if origin is dict:
        return {str(key): _convert(arguments[1], value, f"{path}.{key}") for key, value in data.items()}
    if kind is str:
        return data.text if isinstance(data, RawScalar) else str(data).lower() if isinstance(data, bool) else str(data)
    return None if data is None else kind(plain(data))


def _accepts(kind: Any, data: Any) -> bool:
    origin, value = typing.get_origin(kind), data.value if isinstance(data, RawScalar) else data
    if dataclasses.is_dataclass(kind) or origin is dict:
        return isinstance(value, Mapping)
    if origin is list:
        return isinstance(value, list)
    if kind is str or origin is Literal:
        return isinstance(value, str | int | float)
    if kind is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is kind


def _alternative(union: Any, data: Any, path: str) -> Any:
    # If no alternative takes text, try it as a number. An environment variable's value is always text.
    for reading in (data, read_scalar(data) if isinstance(data, str) else data):
        for kind in typing.get_args(union):
            if _accepts(_without_range(kind), reading):
                return kind
    raise _wrong_type(union, data, path)


def _without_range(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind


def _dataclass(kind: Any, data: Mapping[str, Any], path: str) -> Any:
    prefix = f"{path}." if path else ""
    hints = field_types(kind, with_ranges=True)
    for key in data:
        if key not in hints:
            raise Refused(f"unknown setting '{prefix}{key}'{suggest(str(key), hints, prefix)}")
    for field in dataclasses.fields(kind):
        if field.name not in data and field.default is dataclasses.MISSING is field.default_factory:
            raise Refused(f"{prefix}{field.name} is missing")
    values = {key: _convert(hints[key], value, prefix + key) for key, value in data.items()}
    if _has_pending(values):
        return Pending()
    try:
        return kind(**values)
    except ValueError as error:
        raise Refused(f"{prefix}{error}") from error


def _has_pending(data: Any) -> bool:
    if isinstance(data, dict | list):
        return any(map(_has_pending, data.values() if isinstance(data, dict) else data))
    return isinstance(data, Pending)


def _wrong_type(kind: Any, data: Any, path: str) -> Refused:
    if isinstance(data, Mapping | list):
        found = "a mapping" if isinstance(data, Mapping) else "a list"
    elif is_secret(path, str(plain(data))):
        found = HIDDEN
    else:
        found = "null" if data is None else repr(data.text if isinstance(data, RawScalar) else data)
    return Refused(f"{path} must be {describe(kind)}, not {found}")


def describe(kind: Any) -> str:
    origin = typing.get_origin(kind)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(dict.fromkeys(describe(_without_range(option)) for option in typing.get_args(kind)))
    if dataclasses.is_dataclass(kind) or origin is dict:
        return "a mapping"
    return "a list" if origin is list else _NAMES.get(kind, "text")


def require_splittable(args: str) -> None:
    try:
        shlex.split(args)
    except ValueError as error:
        raise ValueError(f"args cannot be split: {error}") from error


def escape_interpolation(text: str) -> str:
    """Text that OmegaConf reads back unchanged, even if it holds `${`."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
