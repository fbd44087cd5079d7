"""The command line as data. It takes Hydra's flags, and keeps what follows `--` as it is."""

import argparse
from dataclasses import dataclass
from typing import NoReturn

from runner.config.reading.overrides import Override, parse_override
from runner.errors import Refused, suggest

# Flags that only ask Hydra about itself, with their short forms.
_HYDRA_SWITCHES = (("--hydra-help",), ("--shell-completion", "-sc"))
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


@dataclass(frozen=True)
class Arguments:
    overrides: list[Override]
    # The whole command line.
    typed: list[str]
    script_args: list[str] | None
    multirun: bool
    help: bool
    version: bool
    show_config: str | None
    package: str | None
    resolve: bool
    info: str | None
    config_dir: str | None
    config_path: str | None
    config_name: str | None
    hydra_flags: list[str]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(message)


def parse_arguments(words: list[str]) -> Arguments:
    runner_words = words[: words.index("--")] if "--" in words else words
    parser = Parser(add_help=False, allow_abbrev=False)
    switches = (("--help", "-h"), ("--version",), ("--multirun", "-m"), ("--run", "-r"), ("--resolve",))
    for names in (*switches, *_HYDRA_SWITCHES):
        parser.add_argument(*names, action="store_true")
    for names in (("--package", "-p"), ("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn")):
        parser.add_argument(*names)
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS)
    flags, rest = parser.parse_known_args(runner_words)
    for word in rest:
        if word.startswith("-"):
            known = [name for name in parser._option_string_actions if name.startswith("--")]
            raise Refused(f"unknown flag {word.partition('=')[0]}{suggest(word, known)}")
    hydra_flags = [names[0] for names in _HYDRA_SWITCHES if getattr(flags, names[0][2:].replace("-", "_"))]
    return Arguments(
        overrides=[parse_override(word) for word in rest],
        typed=words,
        script_args=words[len(runner_words) + 1 :] if "--" in words else None,
        multirun=flags.multirun,
        help=flags.help,
        version=flags.version,
        show_config=flags.cfg,
        package=flags.package,
        resolve=flags.resolve,
        info=flags.info,
        config_dir=flags.config_dir,
        config_path=flags.config_path,
        config_name=flags.config_name,
        hydra_flags=hydra_flags,
    )
