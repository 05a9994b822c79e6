"""Figures that need no screen and leave nothing in pyplot's global state."""

import io
import warnings
from typing import Any


def new_figure(width: float, height: float) -> Any:
    """A matplotlib figure, in inches. Give users' text to it with `parse_math=False`."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def to_png(figure: Any) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
