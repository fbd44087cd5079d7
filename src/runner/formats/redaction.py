"""Keeping tokens and passwords out of everything that is written or printed.

A secret in a job moves into an environment variable, and the stored job refers to that variable. So the environment
is the one list of secrets, in the parent and in the child alike.

A short password may also be a folder's name. So it is hidden only in messages, where it stands as a word of its own,
and never in stored settings and results, which later steps and replays must be able to use.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"
_MOVED_PREFIX = "ACCEL_RUNNER_SECRET_"
# Shorter values would match all over ordinary text. From the second length on, a match is no accident.
_SHORTEST_SEARCHED, _SHORTEST_UNIQUE = 4, 12

_PASSWORD_NAME = re.compile(r"(^|_)secret(_|$)|(password|passwd|passphrase)(_|$)|._pwd$")
_TOKEN_NAME = re.compile(
    r"(^|_)((api|access|private|auth|license|app|wandb|openai|anthropic|comet|neptune|hf|aws)_?key"
    r"|(auth|access|api|hf)?token|credentials?|pass|pat)$"
)
_INNOCENT_NAME = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|image|start|end|stop|max|min|num|n|per|new|first|last)_token$"
    r"|_(file|path|dir)$"
)
# Counts and switches, as in `--pass 2` or `--use_auth_token true`.
_INNOCENT_VALUE = re.compile(r"(?i)\d{1,5}|true|false|none|null|yes|no")
_RANDOM_VALUE = re.compile(r"(?=.*\d)[\w+/=-]{16,}")
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?=@)")
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|sk-[A-Za-z0-9_-]{20,})")
# Only the name is consumed, so that an assignment inside another one's value is found too.
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?P<name>--[\w.-]{1,80}[= ]|[\w.-]{1,200}=)(?!\$\{|--)"
    r"""(?=(?:'(?P<single>[^'\n]{1,2000})'|"(?P<double>[^"\n]{1,2000})"|(?P<bare>[^\s'"]{1,2000})))"""
)


def is_secret(name: str, value: str) -> bool:
    kind = _kind_of_name(name)
    if not kind or not value or value == HIDDEN or value.startswith("${"):
        return False
    if kind == "key":
        # `--sort-key name` is no secret, and `OPENAI_KEY` is one.
        return name.rstrip("= ").rpartition(".")[2].isupper() or bool(_RANDOM_VALUE.fullmatch(value))
    return kind == "password" or not _INNOCENT_VALUE.fullmatch(value)


@functools.lru_cache(maxsize=4096)
def _kind_of_name(name: str) -> str | None:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    if words.startswith(_MOVED_PREFIX.lower()):
        return "password"
    if _INNOCENT_NAME.search(words):
        return None
    if _PASSWORD_NAME.search(words):
        return "password"
    if _TOKEN_NAME.search(words):
        return "token"
    return "key" if words.endswith("_key") or words == "key" else None


def redact(text: str) -> str:
    """For messages and logs."""
    text = redact_stored(text)
    for value in _secret_variables().values():
        if len(value) < _SHORTEST_UNIQUE and value in text:
            text = re.sub(rf"(?<![\w/.-]){re.escape(value)}(?![\w/-]|\.\w)", HIDDEN, text)
    return text


def redact_stored(text: str) -> str:
    """For text that a program or a shell will read again."""
    return "".join(HIDDEN if name else part for part, name in _split(text))


def redact_data(data: Any) -> Any:
    if isinstance(data, str):
        return redact_stored(data)
    if isinstance(data, Mapping):
        return {key: redact_data(value) for key, value in data.items()}
    return [redact_data(item) for item in data] if isinstance(data, list | tuple) else data


def redact_command(words: list[str]) -> list[str]:
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("--") and "=" not in before and is_secret(before, word) and not word.startswith("--"):
            hidden.append(HIDDEN)
        elif equals and is_secret(name, value):
            hidden.append(f"{name}={HIDDEN}")
        else:
            hidden.append(redact_stored(word))
    return hidden


def with_variables_for_secrets(path: tuple[str, ...], text: str, escape: Callable[[str], str]) -> str:
    """A setting's text with `${oc.env:NAME}` in place of each secret, which is put into that variable."""
    parts = [(text, "_".join(path))] if path and is_secret(path[-1], text) else _split(text)
    return "".join(f"${{oc.env:{_variable_for(name, part)}}}" if name else escape(part) for part, name in parts)


def _split(text: str) -> Iterator[tuple[str, str | None]]:
    """The text in parts. Each part that is a secret comes with a name for it."""
    spans = [(*match.span(), "token") for match in _KNOWN_TOKEN.finditer(text)]
    spans += [(*match.span(), "login") for match in _URL_PASSWORD.finditer(text)]
    for match in _ASSIGNMENT.finditer(text):
        quoting = str(match.lastgroup)
        if is_secret(match["name"], match[quoting]):
            spans.append((*match.span(quoting), match["name"]))
    for name, value in _secret_variables().items():
        if len(value) >= _SHORTEST_UNIQUE and value in text:
            spans += [(*match.span(), name) for match in re.finditer(re.escape(value), text)]
    position = 0
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > position:
            yield text[position : max(start, position)], None
            yield text[max(start, position) : end], name
            position = end
    yield text[position:], None


def _variable_for(name: str, secret: str) -> str:
    for variable, known in _secret_variables().items():
        if known == secret:
            return variable
    variable = _MOVED_PREFIX + re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    while os.environ.setdefault(variable, secret) != secret:
        variable += "_"
    return variable


def _secret_variables() -> dict[str, str]:
    secrets = {}
    for name in filter(_kind_of_name, os.environ):
        value = os.environ[name]
        # A path, as in `SSH_KEY=/home/...`, only says where a secret is.
        is_path = value.startswith("/") and os.path.lexists(value)
        if len(value) >= _SHORTEST_SEARCHED and is_secret(name, value) and not is_path:
            secrets[name] = value
    return secrets
