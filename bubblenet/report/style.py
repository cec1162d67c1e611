"""The Matplotlib style of all figures, and their reproducible export as SVG and PDF."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

RC_PARAMS: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType, because journals reject Type 3 fonts.
    "svg.fonttype": "none",  # The viewer renders text, with a font that supports its script.
    "svg.hashsalt": "bubblenet",
    "text.parse_math": False,  # A class name with two dollar signs must not be parsed as math.
    "text.usetex": False,
}
# The colour-blind-safe palette of Okabe and Ito.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
LINE_STYLES = ("-", "--", ":", "-.")


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply `RC_PARAMS` and suppress missing-glyph warnings within the context."""
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def get_colour(series_index: int) -> str:
    return COLOURS[series_index % len(COLOURS)]


def get_line_style(series_index: int) -> dict[str, Any]:
    """Return keyword arguments for `plot`. The dash pattern changes when the colours repeat."""
    line_style = LINE_STYLES[series_index // len(COLOURS) % len(LINE_STYLES)]
    return {"color": get_colour(series_index), "ls": line_style}


def render_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return buffer.getvalue()


def render_pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()
