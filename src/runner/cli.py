"""The command line: arguments in, exit code out."""

import io
import os
import signal
import sys

from runner.errors import EXIT_FAILED, EXIT_REFUSED, Failed, Refused, about_os_error


def main() -> int:
    try:
        return _run(sys.argv[1:])
    except Refused as error:
        return _report(str(error), EXIT_REFUSED)
    except Failed as error:
        return _report(str(error), EXIT_FAILED)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename is None:
            return _report("the working directory no longer exists", EXIT_REFUSED)
        return _report(about_os_error(error), EXIT_REFUSED if isinstance(error, PermissionError) else EXIT_FAILED)


def _report(message: str, exit_code: int) -> int:
    from runner.display import terminal

    terminal.error(message)
    return exit_code


def _run(words: list[str]) -> int:
    # The imports are here because `exec` must not pay for Hydra, which all other commands need.
    if words[:1] == ["exec"]:
        from runner.commands.exec_program import exec_program

        exec_program(words[1:])
    from runner.process.descendants import collect_garbage_rarely

    collect_garbage_rarely()
    from runner.commands.dispatch import dispatch
    from runner.display import terminal

    if isinstance(sys.stdout, io.TextIOWrapper):
        # As standard error does, for a locale that lacks a character such as µ.
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_code = dispatch(words)
    terminal.raise_if_output_was_lost()
    return exit_code
