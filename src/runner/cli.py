"""The command line: arguments in, exit code out."""

import os
import shlex
import signal
import sys

from runner.commands import old_scripts, past_runs
from runner.commands.completion import completions
from runner.commands.start import start
from runner.config.arguments import parse_arguments
from runner.config.catalog import Catalog
from runner.errors import EXIT_FAILED, EXIT_OK, EXIT_REFUSED, Failed, Refused, suggest
from runner.report import terminal


def main() -> int:
    try:
        return _dispatch(sys.argv[1:])
    except (Refused, Failed) as error:
        terminal.error(str(error))
        return EXIT_REFUSED if isinstance(error, Refused) else EXIT_FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _dispatch(words: list[str]) -> int:
    if words[:1] in (["-sc"], ["--shell-completion"]) and words[-1].startswith("query="):
        print("\n".join(completions(os.environ.get("COMP_LINE", ""))))
        return EXIT_OK
    if words and words[0] in old_scripts.NAMES:
        words = old_scripts.translate(words)
        terminal.line(shlex.join(["python", "-m", "runner", *words]), "cyan")
    if words and words[0] in past_runs.NAMES:
        return past_runs.run_command(words)
    if words and words[0].replace("-", "_").isidentifier() and not words[0].startswith("-"):
        catalog = Catalog()
        named = [f"{kind}={name}" for kind in ("job", "recipe") for name in catalog.options(kind)]
        raise Refused(
            f"unknown command '{words[0]}'{suggest(words[0], [*past_runs.NAMES, *old_scripts.NAMES, *named])}"
        )
    return start(parse_arguments(words))
