"""What a bare `python -m runner` and `--help` print."""

from runner.config.catalog import GROUPS, Catalog, purpose
from runner.display import terminal

_USAGE = """\
python -m runner job=NAME|FILE [key=value ...]     run a job
python -m runner recipe=NAME|FILE [key=value ...]  run a recipe's steps in order
python -m runner -m job=NAME key=a,b,c             sweep
python -m runner exec -- COMMAND [ARG...]          run a program, warmed
python -m runner cache list | cache clean          see or trim what is stored
python -m runner runs | show RUN | logs [-f] RUN | stop RUN | resume RUN
python -m runner compare RUN RUN...    RUN is a path, `latest` or a name's end
python -m runner cache-warmer | run-profiling | embed-cache   old scripts' flags

dry_run=true checks and prints the plan; --cfg job prints the settings.
Also: background=true, timeout_s=3600, seed=0, hydra.run.dir=FOLDER.
"""


def print_listing(catalog: Catalog) -> None:
    for kind in ("job", "recipe"):
        if options := catalog.options(kind):
            terminal.line(f"{kind.capitalize()}s", "bold")
            for name, path in options.items():
                terminal.line(f"  {name:<18} {purpose(path)}")
    terminal.line("\nRun one with job=NAME or recipe=NAME. --help says more.")


def print_help(catalog: Catalog) -> None:
    terminal.line(_USAGE)
    terminal.line("Config groups (group=option)", "bold")
    for group in sorted(GROUPS):
        terminal.hanging(f"  {group:<11}", ", ".join(catalog.options(group)))
    terminal.line("")
    print_listing(catalog)
