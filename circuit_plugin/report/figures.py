"""Figures, by matplotlib: a circuit's drawing, and the charts of reports."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch
from matplotlib.path import Path

from ..errors import InputError, choose
from ..features.circuit import FeatureCircuit
from ..files import PathLike, as_path, write_bytes
from ..graph import Circuit
from ..graph.storage import read_header
from .layout import HALF_HEIGHT, Drawing, lay_out_edges, lay_out_features, strengths

HELPS, HURTS, PLAIN, INK = "#1f6fb2", "#d1495b", "#6b7280", "#1f2937"
DASHES = {"q": (0, (4, 2)), "k": (0, (1, 1.5)), "v": "solid", "": "solid"}
MOST_DRAWN = 20_000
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

    def _repr_svg_(self) -> str:
        text = self.encoded("svg").decode()
        return text[text.index("<svg") :]


def draw(circuit: Any, path: PathLike | None = None) -> Picture:
    """Draw a circuit, a circuit of features or a study, and save it as .svg, .png or .pdf if there is a `path`.

    Lines are coloured by sign where the scores are attributions, and always for a study.
    """
    kind = path and choose("kind of picture", as_path(path).suffix.lower()[1:], ("svg", "png", "pdf"))
    effects: Any = None
    if hasattr(circuit, "data"):
        circuit, effects = circuit_of(circuit.data)
    elif isinstance(circuit, Circuit) and circuit.provenance.get("method") in ("eap", "eap-ig", "exact"):
        effects = circuit.scores
    if isinstance(circuit, FeatureCircuit):
        picture = _drawn(
            lay_out_features(circuit.effects, list(circuit.edges)), list(circuit.edges.values()), len(circuit.edges)
        )
    elif isinstance(circuit, Circuit) and len(circuit) <= MOST_DRAWN:
        picture = _drawn(lay_out_edges(circuit), effects, len(circuit))
    else:
        raise InputError(
            f"Cannot draw {circuit!r}. Give a circuit of at most {MOST_DRAWN:,} edges, such as ranking.top(300)."
        )
    if path and kind:
        write_bytes(path, picture.encoded(kind))
    return picture


def circuit_of(study: dict[str, Any]) -> tuple[Circuit, list[float] | None]:
    """The circuit that a study leads with, and its edges' effects."""
    edges, bit = study["edges"], leading_size(study)
    mine = [index for index, sizes in enumerate(edges["sizes"]) if sizes >> bit & 1]
    circuit = Circuit.from_edges(read_header("study", study)[0], [edges["name"][index] for index in mine])
    return circuit, edges["effect"] and [edges["effect"][index] for index in mine]


def leading_size(study: dict[str, Any]) -> int:
    """The place of the study's own circuit among the sizes that are drawn or, if it is too large, the last of them."""
    own = [each["edges"] for each in study["curve"]].index(study["result"]["edges"])
    return min(own, max(1, *(sizes.bit_length() for sizes in [0, *study["edges"]["sizes"]])) - 1)


@mpl.rc_context(STYLE)
def _drawn(drawing: Drawing, effects: Sequence[float] | None, count: int) -> Picture:
    width, height = drawing["width"], drawing["height"] + 30
    picture = Picture((width / 100, height / 100))
    axes = picture.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    strong = strengths(effects, count)
    links = sorted(drawing["links"], key=lambda link: strong[link["edge"]])
    weights = np.array([strong[link["edge"]] for link in links])
    colours = [PLAIN if effects is None else HELPS if effects[link["edge"]] >= 0 else HURTS for link in links]
    curves = [Path(np.reshape(link["points"], (4, 2)), [Path.MOVETO, *[Path.CURVE4] * 3]) for link in links]
    if links:
        faded = [(colour, 0.1 + 0.8 * weight) for colour, weight in zip(colours, weights, strict=True)]
        dashes = [DASHES[link["port"]] for link in links]
        axes.add_collection(
            PathCollection(
                curves, facecolors="none", edgecolors=faded, linewidths=0.3 + 4 * weights**1.5, linestyles=dashes
            )
        )
    sent: Counter[str] = Counter()
    for link in links:
        sent[link["source"]] += 0 if effects is None else effects[link["edge"]]  # type: ignore[assignment]
    most = max([abs(x) for name, x in sent.items() if name not in ("input", "m0")], default=0) or 1
    for node in drawing["nodes"]:
        share = 0 if node["kind"] == "end" else min(1, abs(sent[node["name"]]) / most) ** 0.7
        fill = 1 - share * (1 - np.array(mpl.colors.to_rgb(HELPS if sent[node["name"]] >= 0 else HURTS)))
        corner = node["x"] - node["width"] / 2, node["y"] - HALF_HEIGHT
        style = {
            "facecolor": fill,
            "edgecolor": INK,
            "linewidth": 0.6,
            "linestyle": "--" if node["kind"] == "error" else "-",
        }
        axes.add_patch(
            FancyBboxPatch(corner, node["width"], 2 * HALF_HEIGHT, "round,pad=0,rounding_size=4", **style, zorder=3)
        )
        axes.text(
            node["x"],
            node["y"] + 1,
            node["label"],
            ha="center",
            va="center",
            size=7.5,
            color="white" if share > 0.6 else INK,
        )
    for row in drawing["rows"]:
        axes.text(6, row["y"], row["label"], va="center", size=8, color=PLAIN)
    keys: list[tuple[str, str, Any]] = [("helps", HELPS, "solid"), ("hurts", HURTS, "solid")] * (effects is not None)
    keys += [(f"into {port}", PLAIN, DASHES[port]) for port in "qkv" if any(link["port"] == port for link in links)]
    if keys:
        handles = [Line2D([], [], color=colour, linestyle=dash, label=name) for name, colour, dash in keys]
        axes.legend(handles=handles, loc="lower center", ncols=len(keys), fontsize=8)
    return picture
