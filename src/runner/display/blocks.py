"""The parts that a summary is made of. They hold plain text: whoever draws them does the escaping."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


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
