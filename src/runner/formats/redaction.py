"""Keeping tokens and passwords out of everything that is written or printed.

A secret in a job moves into an environment variable, and the stored job refers to that variable. So the environment
is the one list of secrets, in the parent and in the child alike.
"""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
_MOVED_PREFIX = "ACCEL_RUNNER_SECRET_"
# Shorter values ("1", "true") would match all over ordinary text.
_SHORTEST_SEARCHED = 6

_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase)(_|$)"
    r"|(^|_)((api|access|private|auth|license)_?key|(auth|access|api|hf)?token|credentials?|pass|pat)$"
)
_VOCABULARY_TOKEN = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|image|start|end|stop)_token$")
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?=@)")
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|sk-[A-Za-z0-9_-]{20,})")
_ASSIGNMENT = re.compile(r"(?<![\w.-])(--[\w.-]{1,80}[= ]|[\w.-]{1,200}=)(?!\$\{|--)([^\s'\"]+)")


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY_TOKEN.search(words)


def redact(text: str) -> str:
    for value in sorted(_secret_variables().values(), key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    text = _KNOWN_TOKEN.sub(HIDDEN, _URL_PASSWORD.sub(HIDDEN, text))
    return _ASSIGNMENT.sub(_hide_assigned, text)


def _hide_assigned(match: re.Match[str]) -> str:
    name, value = match.groups()
    return name + (HIDDEN if is_secret_name(name) else _ASSIGNMENT.sub(_hide_assigned, value[:2000]) + value[2000:])


def redact_data(data: Any) -> Any:
    if isinstance(data, str):
        return redact(data)
    if isinstance(data, Mapping):
        return {key: redact_data(value) for key, value in data.items()}
    return [redact_data(item) for item in data] if isinstance(data, list | tuple) else data


def redact_command(words: list[str]) -> list[str]:
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("--") and "=" not in before and is_secret_name(before) and not word.startswith("--"):
            hidden.append(HIDDEN)
        elif equals and is_secret_name(name) and not value.startswith("${"):
            hidden.append(f"{name}={HIDDEN}")
        else:
            hidden.append(redact(word))
    return hidden


def variable_for_secret(path: tuple[str, ...], value: str) -> str | None:
    """If this setting is or holds a secret, put it in the environment and return the variable's name."""
    if not value or (not is_secret_name(path[-1]) and redact(value) == value):
        return None
    for name, known in _secret_variables().items():
        if known == value:
            return name
    name = _MOVED_PREFIX + re.sub(r"[^A-Z0-9]+", "_", "_".join(path).upper())
    while os.environ.setdefault(name, value) != value:
        name += "_"
    return name


def _secret_variables() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if len(value) >= _SHORTEST_SEARCHED and is_secret_name(name)
    }
