"""The errors that users see, and the exit codes that go with them."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_REFUSED = 2


class Refused(Exception):
    """Input that cannot be used. The message names the cause and is shown without a traceback."""


class Failed(Exception):
    """The work ran and failed, wholly or in part. `result` holds what it found all the same."""

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class CannotPackage(Failed):
    """The module does something that no package can do. The message says what, and starts with "it" or "its"."""


class CacheMismatch(Exception):
    """The cache holds no package for this module on this machine. The message names the difference."""


@contextmanager
def refusing(subject: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns these errors into a refusal that says `subject`, and then their cause."""
    try:
        yield
    except errors as error:
        cause = str(error)
        if not isinstance(error, Refused):
            cause = getattr(error, "strerror", None) or " ".join(cause.split())[:400]
        # The text of a KeyError is only the key.
        if not cause or isinstance(error, LookupError):
            cause = one_line(error)
        raise Refused(f"{subject}: {cause}") from error


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """The end of a message about an unknown word: the nearest choice, or else all of them."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    if nearest:
        return f"; did you mean '{prefix}{nearest[0]}'?"
    return f"; choose from {', '.join(known)}" if known else ""


def one_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__


def about_os_error(error: OSError, place: object = None) -> str:
    """`place` is where the work was, for an error that names no file, as that of a failed write."""
    path = error.filename2 or error.filename or place
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"the disk is full ({error.strerror})" + (f" at {path}" if path else "") + "; free some space and try again"
        )
    return f"{path}: {error.strerror}" if error.strerror and error.filename else one_line(error)
