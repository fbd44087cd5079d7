"""Hydra's part: composing the chosen job and group options."""

import copy
import functools
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.catalog import Catalog
from runner.config.reading import yaml_files
from runner.errors import Refused, suggest
from runner.formats.files import shipped


def compose_groups(choices: Mapping[str, str | None], catalog: Catalog) -> dict[str, Any]:
    """The composed config as plain data, with `${...}` left for later. Its `hydra` entry is Hydra's own config."""
    for group, option in choices.items():
        options = catalog.options(group)
        if option is not None and not group.startswith("hydra/"):
            if option not in options:
                raise Refused(f"unknown {group} '{option}'{suggest(option, options, f'{group}=')}")
            if catalog.user_dir and options[option].is_relative_to(catalog.user_dir):
                # Parse it with our reader first, because its errors give the line number.
                yaml_files.read_mapping(options[option])
    words = tuple(f"{group}={quoted(option)}" for group, option in sorted(choices.items()) if option is not None)
    tree = copy.deepcopy(_compose(words, catalog))
    return {key: value for key, value in tree.items() if choices.get(key, key) is not None}


@functools.cache
def _compose(words: tuple[str, ...], catalog: Catalog) -> dict[str, Any]:
    with hydra_session(list(words), catalog) as config:
        tree: Any = OmegaConf.to_container(config)
    return dict(tree)


@contextmanager
def hydra_session(words: list[str], catalog: Catalog) -> Iterator[DictConfig]:
    if catalog.user_dir:
        words = [*words, f"hydra.searchpath=[{quoted(f'file://{catalog.user_dir}')}]"]
    with hydra.initialize_config_dir(str(shipped("conf")), job_name="accel-runner", version_base="1.3"):
        try:
            config = hydra.compose("config", words, return_hydra_config=True)
        except (HydraException, OmegaConfBaseException) as error:
            if "submitit" in str(error).partition("\n")[0] and not importlib.util.find_spec("submitit"):
                raise Refused('this launcher needs the slurm extra: pip install ".[slurm]" in the checkout') from error
            raise Refused(_first_sentences(error)) from error
        yield config


def ask_hydra(overrides: list[str], flags: list[str]) -> None:
    """Hand a question about Hydra itself, such as `--info`, to its own command line."""
    # Hydra knows the groups and its own settings. Values, and files from elsewhere, are merged after it is done.
    known = re.compile(r"[+~]*(hydra[./].*|(job|device|model|shape_grid|profiler|memory|install|uninstall)=\w+)")
    sys.argv[:] = ["accel-runner", *filter(known.fullmatch, overrides), *flags]
    hydra.main(str(shipped("conf")), "config", version_base="1.3")(lambda _: None)()


def quoted(text: str, always: bool = False) -> str:
    is_word = text.isascii() and text.isidentifier()
    return text if is_word and not always else QuotedString(text, Quote.single).with_quotes()


def _first_sentences(error: Exception) -> str:
    options = getattr(error, "options", None)
    first = (str(error) or str(error.__cause__)).strip().splitlines()[0]
    wanted = str(getattr(error, "missing_cfg_file", "")).rpartition("/")[2]
    return first + (suggest(wanted, options) if options else "")
