"""The command lines of the scripts that the jobs replace, as the words of a job's command."""

import argparse
import re
from pathlib import Path

from runner.backends.registry import name_for_device_type
from runner.config.reading.overrides import Parser, quoted
from runner.errors import Refused
from runner.formats.typed import escape_interpolation

_OVERRIDE = re.compile(r"[+~]*[a-z_][\w./]*=.*")
_PATH_FLAGS = ("--config", "--lerobot-dir", "-o", "--output")


def translate(words: list[str]) -> list[str]:
    """Overrides such as `dry_run=true` may stand among the old flags, and are passed on."""
    name, *rest = words
    flags, overrides = list[str](), list[str]()
    for before, word in zip(words, rest, strict=False):
        is_override = _OVERRIDE.fullmatch(word) and before not in _PATH_FLAGS and not Path(word).exists()
        (overrides if is_override else flags).append(word)
    parser = Parser(prog=f"python -m runner {name}")
    settings = _SCRIPTS[name](parser, flags)
    return [*(f"{key}={value}" for key, value in settings.items() if value is not None), *overrides]


def _cache_warmer(parser: Parser, flags: list[str]) -> dict[str, object]:
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--max_side", type=int, default=960)
    parser.add_argument("--step", type=int, default=32)
    given = parser.parse_args(flags)
    kind, _, index = given.device.partition(":")
    return {
        "job": "warm_mineru",
        "device": name_for_device_type(kind) if kind == "cuda" else kind,
        "device.index": index or None,
        "shape_grid.max_side": given.max_side,
        "shape_grid.step": given.step,
    }


def _run_profiling(parser: Parser, flags: list[str]) -> dict[str, object]:
    parser.add_argument("model", nargs="?")
    parser.add_argument("--config")
    parser.add_argument("--lerobot-dir")
    schedule = ("wait", "warmup", "active", "repeat")
    for name in ("nproc", "port", *(f"profile-{part}" for part in schedule)):
        parser.add_argument(f"--{name}", type=int)
    for name in ("resume", "foreground", "disable-outer-suffix-checkpoint"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument(
        "--mix", "--mixed", "--mixed_precision", nargs="?", const="fp16", choices=["fp16", "bf16", "fp8", "no"]
    )
    parser.add_argument("--gc", action="store_const", const="all")
    parser.add_argument("--disable-gc", action="store_const", const="0", dest="gc", default=argparse.SUPPRESS)
    given = parser.parse_args(flags)
    if not (given.config or given.model):
        raise Refused("run-profiling needs a model's name, such as pi05, or --config")
    return {
        "job": "profile_pi05",
        "profile.config": _path(given.config or given.model),
        "profile.project_dir": given.lerobot_dir and _path(given.lerobot_dir),
        "profile.nproc": given.nproc,
        "profile.port": given.port,
        "profile.resume": "true" if given.resume else None,
        "profile.mixed_precision": given.mix,
        "profile.recompute_layers": given.gc,
        "profile.env.PI05_DISABLE_OUTER_TRAIN_SUFFIX_CHECKPOINT": 1 if given.disable_outer_suffix_checkpoint else None,
        **{f"profiler.{part}": getattr(given, f"profile_{part}") for part in schedule},
        "background": None if given.foreground else "true",
    }


def _embed_cache(parser: Parser, flags: list[str]) -> dict[str, object]:
    parser.add_argument("-o", "--output", required=True)
    # The script did both whether or not they were given, and so does the job.
    parser.add_argument("-r", "--remove-plat-info", action="store_true")
    parser.add_argument("-a", "--append-cache", action="store_true")
    parser.add_argument("files", nargs="+")
    given = parser.parse_intermixed_args(flags)
    inputs = f"[{','.join(map(_path, given.files))}]"
    return {"job": "embed_cache", "embed.format": "vector", "embed.output": _path(given.output), "embed.inputs": inputs}


def _path(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./-]+", text, re.ASCII) and not re.fullmatch(r"(?i)null|true|false|[\d.e_-]+", text)
    return text if is_plain else quoted(escape_interpolation(text), always=True)


_SCRIPTS = {"cache-warmer": _cache_warmer, "run-profiling": _run_profiling, "embed-cache": _embed_cache}
NAMES = tuple(_SCRIPTS)
