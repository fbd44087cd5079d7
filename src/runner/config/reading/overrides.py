"""One setting from the shell or from a file, and reading the shell's form of it."""

import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException

from runner.config.reading import yaml_files
from runner.errors import Refused
from runner.formats.redaction import redact_command
from runner.formats.typed import RawScalar, read_scalar

# Where an override came from. A group named at a higher rank drops the values that lower ranks gave for that group.
SHELL, STEP, FILE = 2, 1, 0

MAX_POINTS = 10_000
# A placeholder key for the words after `--`, until the job's stage is known.
SCRIPT_ARGS = "--"
_FORM = re.compile(r"(\+{0,2}|~)([\w./@-]+)(?:=(.*))?", re.DOTALL)
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)")
_SIMPLE = re.compile(r"[\w./-]+")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    rank: int = SHELL
    removes: bool = False


@dataclass(frozen=True)
class Choices:
    """The value of an override that is swept over."""

    values: list[Any]


def parse_override(word: str) -> Override:
    """Hydra's grammar, widened in two ways: `+` is never needed, and what does not parse is taken as plain text."""
    form = _FORM.fullmatch(word)
    if not form or (form[3] is None and form[1] != "~"):
        raise Refused(f"cannot read '{redact_command([word])[0]}': settings are written key=value")
    if form[1] == "~":
        return Override(form[2], None, removes=True)
    try:
        return Override(form[2], _value(form[3]))
    except Refused as error:
        raise Refused(f"{form[2]}: {error}") from error


def _value(text: str) -> Any:
    if _SIMPLE.fullmatch(text) or not text:
        return None if text.lower() == "null" else read_scalar(text)
    if not text.startswith(("[", "{", "'", '"')) and not _SWEEP_FUNCTION.fullmatch(text):
        # A comma sweeps unless it is escaped or inside ${...}.
        parts = re.findall(r"(?:\\,|\$\{[^}]*\}+|[^,])+", text)
        if len(parts) > 1:
            return Choices([_value(part.strip()) for part in parts])
        return re.sub(r"\\([,=: ()\[\]])", r"\1", text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        if text.startswith(("[", "{")):
            return yaml_files.parse(text, "the value")
        raise Refused(f"cannot read the value: {str(error).splitlines()[0]}") from error
    if not parsed.is_sweep_override():
        # Hydra drops the original text of list items, and would give a script 0.0001 for 1e-4.
        flat_list = re.fullmatch(r"\[[\w., +/-]*\]", text)
        return yaml_files.parse(text, "the value") if flat_list else _unquoted(parsed.value())
    if not parsed.is_discrete_sweep() or text.startswith("glob"):
        raise Refused("list the values to sweep over, or use range()")
    values = []
    for value in parsed.sweep_iterator():
        values.append(_unquoted(value))
        if len(values) > MAX_POINTS:
            raise Refused(f"more than {MAX_POINTS:,} values to sweep over, which is the limit")
    return Choices(values)


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, dict):
        return {str(_unquoted(key)): _unquoted(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value


def text_of(value: Any) -> str:
    """A value as one would write it on the shell."""
    if isinstance(value, list):
        return f"[{','.join(map(text_of, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{text_of(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return value.text if isinstance(value, RawScalar) else str(value)
