"""The command line: arguments in, exit code out."""

import os
import signal
import sys

from runner.errors import EXIT_FAILED, EXIT_REFUSED, Failed, Refused


def main() -> int:
    try:
        return _run(sys.argv[1:])
    except (Refused, Failed) as error:
        from runner.display import terminal

        terminal.error(str(error))
        return EXIT_REFUSED if isinstance(error, Refused) else EXIT_FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(words: list[str]) -> int:
    # The imports are here because `exec` must not pay for Hydra, which all other commands need.
    if words[:1] == ["exec"]:
        from runner.commands.exec_program import exec_program

        exec_program(words[1:])
    from runner.commands.dispatch import dispatch

    return dispatch(words)
