"""A plot as a picture that a page can hold. matplotlib is imported here, and only for a page that has plots."""

import base64
import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from runner.display.blocks import Plot

_WIDTH_IN = 9.0
_STYLE: Any = {
    # The browser draws the text, in fonts that cover users' languages. A `$` in it is not mathematics.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def data_uri(plot: Plot) -> str:
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = Figure(figsize=(_WIDTH_IN, plot.height_in), layout="constrained")
        plot.draw(canvas)
        canvas.savefig(picture, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
