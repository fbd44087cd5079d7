"""The parts that a summary is made of, and the shell lines that it offers. Whoever draws them does the escaping."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.formats.typed import escape_interpolation


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Answer(Paragraph):
    """What the run was asked. The page shows it first, with any `Code` that follows it."""


@dataclass(frozen=True)
class Code:
    """Lines to be copied, which are never wrapped."""

    text: str


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    # Whether it comes in parts also in a pipe, if it is wider than a terminal.
    fits_a_pipe: bool = False


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Plot:
    """Only the page shows these, so the terminal never pays for matplotlib."""

    title: str
    # Gets matplotlib's axes, one argument for each panel. All that has a label in the first comes into the legend.
    draw: Callable[..., None]
    # Of one row of panels.
    height_in: float = 3.2
    panels: int = 1


def bars(title: str, axis: str, values: dict[str, float]) -> Plot:
    def draw(axes: Any) -> None:
        colours = ["#9aa3ad", *["#3f8f5b"] * (len(values) - 1)]
        axes.bar_label(axes.barh(list(values), list(values.values()), 0.6, color=colours), fmt="%.4g", padding=3)
        axes.invert_yaxis()
        axes.set(xlabel=axis, xmargin=0.1)

    return Plot(title, draw, 0.8 + 0.4 * len(values))


@dataclass(frozen=True)
class Timeline:
    """Only the page shows this. `data` is as the profile stage's timeline.json holds it."""

    title: str
    data: dict[str, Any]


Block = Paragraph | Code | Table | Heading


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def exec_command(options: list[str], command: list[str] | None = None) -> Code:
    return Code(shlex.join(["python", "-m", "runner", "exec", *options, "--", *(command or ["YOUR_COMMAND"])]))


def override(key: str, text: str) -> str:
    """`key=text`, in quotes if Hydra's grammar would read part of the text as its own syntax."""
    if re.fullmatch(r"[\w./-]+", text) and text.lower() != "null":
        return f"{key}={text}"
    # Inside quotes, backslashes count only before a quote, also the closing one.
    escaped = re.sub(r'(\\*)("|$)', lambda match: match[1] * 2 + (match[2] and '\\"'), escape_interpolation(text))
    return f'{key}="{escaped}"'
