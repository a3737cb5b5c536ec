"""`draw`: a circuit, or its curves, as a figure for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch
from matplotlib.path import Path

from ..errors import InputError, choose
from ..features.circuits.circuit import FeatureCircuit
from ..files import PathLike, as_path, write_bytes
from ..graph import Circuit
from ..graph.storage import has_signed_scores
from ..picture import DASHES, HELPS, HURTS, INK, PLAIN, STYLE, Picture
from . import PICTURES
from .charts import size_curves
from .layout import HALF_HEIGHT, Drawing, faintest, lay_out_edges, lay_out_features, strengths
from .study import Study

PORT_KEYS = {"q": "into q", "k": "into k", "v": "into v, an MLP or the logits"}
MOST_DRAWN = 20_000
UNRANKED = 0.2
"""The strength of every edge of a circuit that has no scores."""


def draw(circuit: Any, path: PathLike | None = None, *, curves: bool = False) -> Picture:
    """Draw a circuit, a circuit of features, a study, an explanation, a map or a lens.

    With a `path`, it is saved as .svg, .png or .pdf.
    Lines are coloured by sign where the scores are attributions, and always for a study.

    Args:
        curves: Draw a study's faithfulness, metric and KL against size instead.
    """
    kind = path and choose("kind of picture", as_path(path).suffix.lower()[1:], PICTURES)
    if curves and not isinstance(circuit, Study):
        raise InputError(f"{circuit!r} has no curves. Give a study, such as a run's study.json.")
    if curves:
        picture = size_curves(circuit.data["curve"], circuit.data["result"], circuit.data["random"], "edges")
    elif hasattr(type(circuit), "picture"):
        picture = circuit.picture()
    elif isinstance(circuit, FeatureCircuit):
        drawing, effects = lay_out_features(circuit.effects, list(circuit.edges)), list(circuit.edges.values())
        picture = _drawn(drawing, strengths(effects, len(effects)), effects, circuit.effects)
    elif isinstance(circuit, Study):
        picture = _of_edges(circuit.leading_circuit(), True, circuit.data.get("span_tokens", ()))
    elif isinstance(circuit, Circuit) and len(circuit) <= MOST_DRAWN:
        picture = _of_edges(circuit, has_signed_scores(circuit.provenance))
    else:
        raise InputError(
            f"Cannot draw {circuit!r}. Give a circuit of at most {MOST_DRAWN:,} edges, such as ranking.top(300)."
        )
    if path and kind:
        write_bytes(path, picture.encoded(kind))
    return picture


def _of_edges(circuit: Circuit, signed: bool, span_tokens: Sequence[str] = ()) -> Picture:
    drawing = lay_out_edges(circuit, span_tokens)
    if circuit.scores is None:
        return _drawn(drawing, [UNRANKED] * len(circuit), None, {})
    if not signed:
        return _drawn(drawing, strengths(None, len(circuit)), None, {})
    effects, sent = circuit.scores.tolist(), defaultdict[str, float](float)
    for edge, source in {link["edge"]: link["source"] for link in drawing["links"]}.items():
        sent[source] += effects[edge]
    return _drawn(drawing, strengths(effects, len(circuit)), effects, sent)


@mpl.rc_context(STYLE)
def _drawn(
    drawing: Drawing, strong: list[float], effects: list[float] | None, node_effects: Mapping[str, float]
) -> Picture:
    width, height = drawing["width"], drawing["height"] + 40
    picture = Picture((width / 100, height / 100))
    axes = picture.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    links = sorted(drawing["links"], key=lambda link: strong[link["edge"]])
    weights = np.array([strong[link["edge"]] for link in links])
    colours = [PLAIN if effects is None else HELPS if effects[link["edge"]] >= 0 else HURTS for link in links]
    curves = [Path(np.reshape(link["points"], (4, 2)), [Path.MOVETO, *[Path.CURVE4] * 3]) for link in links]
    if links:
        least = faintest(len(strong))
        faded = [(colour, least + (0.9 - least) * weight) for colour, weight in zip(colours, weights, strict=True)]
        dashes = [DASHES[link["port"]] for link in links]
        axes.add_collection(
            PathCollection(
                curves, facecolors="none", edgecolors=faded, linewidths=0.4 + 4 * weights**1.5, linestyles=dashes
            )
        )
    # The embedding and the first MLP carry nearly everything, and would leave every other box pale.
    most = (
        max([abs(x) for name, x in node_effects.items() if name.partition("@")[0] not in ("input", "m0")], default=0)
        or 1
    )
    for node in drawing["nodes"]:
        effect = 0 if node["kind"] == "end" else node_effects.get(node["name"], 0)
        share = min(1, abs(effect) / most) ** 0.7
        fill = 1 - share * (1 - np.array(mpl.colors.to_rgb(HELPS if effect >= 0 else HURTS)))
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
    for column in drawing.get("positions", ()):
        axes.text(column["x"], column["y"], column["text"], ha="center", va="center", size=8, weight="bold", color=INK)
        axes.text(column["x"], column["y"] + 15, column["label"], ha="center", va="center", size=7, color=PLAIN)
    keys = [Line2D([], [], color=HELPS, label="helps"), Line2D([], [], color=HURTS, label="hurts")] * bool(effects)
    if len(set(strong)) > 1:
        keys.append(Line2D([], [], color=PLAIN, linewidth=4, label="stronger" if effects else "ranked higher"))
    if any(link["port"] for link in links):
        keys += [Line2D([], [], color=PLAIN, linestyle=DASHES[port], label=name) for port, name in PORT_KEYS.items()]
    if keys:
        axes.legend(handles=keys, loc="lower center", ncols=len(keys) if width > 700 else 3, fontsize=8, borderpad=0)
    return picture
