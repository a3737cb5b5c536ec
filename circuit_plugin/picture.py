"""The colours and the style that all of matplotlib's figures share."""

import io
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

HELPS, HURTS, PLAIN, INK = "#1f6fb2", "#d1495b", "#6b7280", "#1f2937"
DASHES: dict[str, Any] = {"q": (0, (4, 2)), "k": (0, (1, 1.5)), "v": "solid", "": "solid"}
"""For lines into each kind of input."""
# Text is never read as mathematics, and the same figure gives the same bytes.
STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "circuit",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot."""

    @mpl.rc_context(STYLE)
    def encoded(self, kind: str) -> bytes:
        file = io.BytesIO()
        self.savefig(
            file, format=kind, dpi=150, metadata={"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        )
        return file.getvalue()

    def __html__(self) -> str:
        """Jinja puts this in a page unescaped."""
        return self._repr_svg_()

    def _repr_svg_(self) -> str:
        text = self.encoded("svg").decode()
        return text[text.index("<svg") :]
