"""Matplotlib plots in the reports' style."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from hwgen.html import PALETTE

_STYLE: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e3e6ea",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "hwgen",  # the same plot gives the same bytes
    "text.parse_math": False,  # a `$` in a layer's name stays text
}


@contextmanager
def create_figure(width: float = 8, height: float = 3.6) -> Iterator[Figure]:
    """A figure of that many inches. Draw it and save it inside the block."""
    with mpl.rc_context(_STYLE):
        yield Figure(figsize=(width, height), layout="constrained")


def render_svg(figure: Figure) -> str:
    """The figure as an SVG file's text."""
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return text.getvalue()


def render_inline_svg(figure: Figure) -> Markup:
    """The figure as a part of a page."""
    text = render_svg(figure)
    return Markup(f'<div class="plot">{text[text.index("<svg") :]}</div>')
