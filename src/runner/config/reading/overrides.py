"""One setting from the shell or from a file, and the whole command line as data.

The command line takes Hydra's flags, and keeps what follows `--` as it is.
"""

import argparse
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from runner.config.reading import yaml_files
from runner.errors import Refused, refusing, suggest
from runner.formats.redaction import redact_command
from runner.formats.typed import RawScalar, escape_interpolation, read_scalar

# Where an override came from. A group named at a higher rank drops the values that lower ranks gave for that group.
SHELL, STEP, FILE, IMPLIED = 2, 1, 0, -1

# A placeholder key for the words after `--`, until the job's stage is known.
SCRIPT_ARGS = "--"
SHORT_COMMANDS = {"warm": "warm_program", "profile": "profile_script", "tune": "tune_training"}
_FORM = re.compile(r"(\+{0,2}|~)([\w./@-]+)(?:=(.*))?", re.DOTALL)
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)")
_SIMPLE = re.compile(r"[\w./+-]+")
_SIMPLE_LIST = re.compile(r"[\w., +/-]*")
_PYTHON = re.compile(r"python[\d.]*")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    rank: int = SHELL
    removes: bool = False
    # As it was typed, if it comes from the shell.
    word: str = ""


@dataclass(frozen=True)
class Swept:
    # None if Hydra cannot read it.
    parsed: HydraOverride | None
    # The values as they were typed, where Hydra would lose that or cannot read them.
    parts: list[Any]


def as_overrides(mapping: dict[str, Any], rank: int) -> list[Override]:
    """Nested blocks come first, so that a dotted key refines them wherever it stands."""
    entries = sorted(mapping.items(), key=lambda entry: "." in entry[0])
    return [Override(key.lstrip("+~"), value, rank, removes=key.startswith("~")) for key, value in entries]


def last_text(overrides: list[Override], key: str) -> str | None:
    named = [override.value for override in overrides if override.key == key and override.value is not None]
    return text_of(named[-1]) if named else None


def parse_override(word: str) -> Override:
    """Hydra's grammar, widened in two ways: `+` is never needed, and what does not parse is taken as plain text."""
    form = _FORM.fullmatch(word)
    if not form or (form[3] is None and form[1] != "~"):
        raise Refused(f"cannot read '{redact_command([word])[0]}': settings are written key=value")
    if form[1] == "~":
        return Override(form[2], None, removes=True, word=word)
    with refusing(form[2], Refused):
        return Override(form[2], _value(form[3]), word=word)


def _value(text: str) -> Any:
    if _SIMPLE.fullmatch(text) or not text:
        return None if text.lower() == "null" else read_scalar(text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        if text.startswith(("[", "{")):
            return yaml_files.parse(text, "the value")
        if text.startswith(("'", '"')) or _SWEEP_FUNCTION.fullmatch(text):
            raise Refused(f"cannot read the value: {str(error).splitlines()[0]}") from error
        parts = _split_at_commas(text)
        return Swept(None, parts) if len(parts) > 1 else re.sub(r"\\([,=: ()\[\]])", r"\1", text)
    # Hydra drops the original text of numbers, and would give a script 0.0001 for 1e-4.
    if parsed.is_sweep_override():
        return Swept(parsed, _split_at_commas(text) if _SIMPLE_LIST.fullmatch(text) else [])
    if text.startswith("[") and _SIMPLE_LIST.fullmatch(text[1:-1]):
        return yaml_files.parse(text, "the value")
    return unquoted(parsed.value())


def _split_at_commas(text: str) -> list[Any]:
    """A comma sweeps unless it is escaped or inside ${...}."""
    parts = re.findall(r"(?:\\,|\$\{[^}]*\}+|[^,])+", text)
    return [_value(part.strip()) for part in parts] if len(parts) > 1 else []


def unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [unquoted(item) for item in value]
    if isinstance(value, dict):
        return {str(unquoted(key)): unquoted(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value


def quoted(text: str, always: bool = False) -> str:
    is_word = text.isascii() and text.isidentifier() and text.lower() not in ("null", "true", "false", "inf", "nan")
    return text if is_word and not always else QuotedString(text, Quote.single).with_quotes()


def text_of(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(text_of, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{text_of(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return value.text if isinstance(value, RawScalar) else str(value)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(message)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    """The flags by their names, the `overrides` with one for what follows `--`, and all words as `typed`."""
    if words and words[0] in SHORT_COMMANDS:
        words = [f"job={SHORT_COMMANDS[words[0]]}", *_with_separator(words[1:])]
    runner_words = words[: words.index("--")] if "--" in words else words
    parser = Parser(add_help=False, allow_abbrev=False)
    for names in (("--help", "-h"), ("--version",), ("--multirun", "-m"), ("--run", "-r"), ("--resolve",)):
        parser.add_argument(*names, action="store_true")
    # These only ask Hydra about itself.
    for names in (("--hydra-help",), ("--shell-completion", "-sc")):
        parser.add_argument(*names, action="append_const", dest="hydra_flags", const=names[0])
    for names in (("--package", "-p"), ("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn")):
        parser.add_argument(*names)
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS)
    parser.set_defaults(typed=words)
    arguments, rest = parser.parse_known_args(runner_words)
    for word in rest:
        if word.startswith("-"):
            known = [name for name in parser._option_string_actions if name.startswith("--")]
            raise Refused(f"unknown flag {word.partition('=')[0]}{suggest(word, known)}")
    arguments.overrides = [parse_override(word) for word in rest]
    if program := words[len(runner_words) + 1 :]:
        arguments.overrides.append(Override(SCRIPT_ARGS, escape_interpolation(shlex.join(program))))
    return arguments


def _with_separator(words: list[str]) -> list[str]:
    """After a short command, `--` may be left out. The command starts at the first word that is not ours."""
    for index, word in enumerate(words):
        if word.startswith("-"):
            break
        if "=" not in word and not word.startswith("~"):
            # `profile train.py -- --lr 1` has our separator after the script.
            rest = words[index + 1 :]
            return [*words[:index], "--", word, *(rest[1:] if rest[:1] == ["--"] else rest)]
    return words


def program_settings(command: str, *, takes_python: bool) -> dict[str, str]:
    """A command after `--` as `script` and `args`. With `takes_python`, also the interpreter if it is not ours."""
    first, *rest = shlex.split(command)
    if re.match(r"\w+=", first):
        return {"script": "env", "args": command}
    python = _other_python(first) if _PYTHON.fullmatch(Path(first).name) else None
    as_typed = {"script": python or first, "args": shlex.join(rest)}
    if not _PYTHON.fullmatch(Path(first).name) or (python and not takes_python):
        return as_typed
    # A job's output is never buffered anyway.
    rest = rest[1:] if rest[:1] == ["-u"] else rest
    # As a `script`, a module's name would mean the command or the file of that name.
    if rest[:1] == ["-m"] and len(rest) > 1 and not shutil.which(rest[1]) and not Path(rest[1]).is_file():
        rest = rest[1:]
    elif not rest or not rest[0].endswith(".py"):
        return as_typed
    return {"script": rest[0], "args": shlex.join(rest[1:]), **({"python": python} if python else {})}


def _other_python(name: str) -> str | None:
    """A plain `python` is the runner's own, unless an environment is active."""
    is_plain = name in ("python", "python3", f"python3.{sys.version_info.minor}")
    if is_plain and not {"VIRTUAL_ENV", "CONDA_PREFIX"} & set(os.environ):
        return None
    if not (found := shutil.which(name)):
        return name
    path, ours = Path(found).absolute(), Path(sys.executable)
    return None if path.parent == ours.parent and path.samefile(ours) else str(path)
