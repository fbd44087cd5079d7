"""Warnings from inside a program. They avoid `warnings`, which a program can turn into exceptions."""

import os

_topics_said: set[str] = set()


def warn_once(topic: str, text: str) -> None:
    if topic in _topics_said:
        return
    _topics_said.add(topic)
    try:  # noqa: SIM105
        os.write(2, f"accel-runner: warning: {text}\n".encode(errors="backslashreplace"))
    except OSError:
        # A detached server may have closed its standard error, and then nobody can be told.
        pass


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:400]}"


def warn_about_fault(consequence: str, error: BaseException) -> None:
    warn_once("fault", f"a hook failed, so {consequence} ({describe(error)})")
