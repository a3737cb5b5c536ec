"""The charts of reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from .picture import HELPS, HURTS, INK, PLAIN, STYLE, Picture

if TYPE_CHECKING:
    from ..audit.finding import Finding

HEAT_EDGES, MOST_LABELS = 40, 24


@mpl.rc_context(STYLE)
def size_curves(points: list[dict[str, Any]], own: dict[str, Any], random: list[dict[str, Any]], unit: str) -> Picture:
    """Faithfulness, the metric and KL against size, with their intervals where there are any."""
    panels = {
        "faithfulness": (0, 1),
        "metric": (own["empty_metric"], own["model_metric"]),
        "kl": (own.get("empty_kl"), 0),
    }
    names = [name for name in panels if own[name] is not None]
    picture, points = Picture((3.7 * len(names), 2.8), layout="constrained"), [x for x in points if x[unit]]
    for axes, name in zip(picture.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        known = [point for point in points if point[name] is not None]
        sizes, values = [point[unit] for point in known], [point[name] for point in known]
        ends = [
            point.get("intervals", {}).get(name) or (value, value) for point, value in zip(known, values, strict=True)
        ]
        axes.fill_between(sizes, *np.reshape(ends, (-1, 2)).T, color=HELPS, alpha=0.15, linewidth=0)
        axes.plot(sizes, values, "o-", color=HELPS, markersize=3)
        if f"{name}_without_errors" in own:
            axes.plot(
                sizes,
                [x[f"{name}_without_errors"] for x in known],
                "o--",
                color=HELPS,
                markersize=3,
                label="without error nodes",
            )
        axes.plot(max(1, own[unit]), own[name], "o", color=INK, label="this circuit")
        if drawn := [x for x in random if x[unit] and x[name] is not None]:
            axes.plot([x[unit] for x in drawn], [x[name] for x in drawn], "x", color=HURTS, label="random circuits")
        for level, word in zip(panels[name], ("empty", "model"), strict=True):
            if level is not None:
                axes.axhline(level, color=PLAIN, linewidth=0.7, linestyle=":")
                axes.annotate(word, (0.01, level), xycoords=("axes fraction", "data"), va="bottom", color=PLAIN, size=8)
        axes.margins(y=0.1)
        axes.set(
            xscale="log",
            xlabel=unit,
            title={"kl": "KL from the model", "metric": own["metric_name"]}.get(name, "Faithfulness"),
        )
        low, high = axes.get_xlim()
        if high < 10 * low:  # Within one decade, matplotlib would put ticks at fractions of an edge.
            axes.set_xlim(max(0.9, low / 3), high * 4)
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 3)),
            major_formatter=StrMethodFormatter("{x:,g}"),
            minor_formatter=NullFormatter(),
        )
    picture.legend(*picture.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return picture


@mpl.rc_context(STYLE)
def against_exact(estimates: list[float], exact: list[float], method: str) -> Picture:
    picture = Picture((3.6, 3.2), layout="constrained")
    axes = picture.subplots()
    axes.axline((0, 0), slope=1, color=PLAIN, linewidth=0.7, linestyle=":")
    axes.plot(exact, estimates, "o", color=HELPS, markersize=3)
    axes.set(xlabel="patched alone", ylabel=f"estimated by {method}")
    return picture


@mpl.rc_context(STYLE)
def over_checkpoints(series: list[Finding]) -> Picture:
    picture = Picture((11, 3), layout="constrained")
    left, right = picture.subplots(1, 2)

    def line(axes: Any, name: str, label: str, **style: Any) -> None:
        values = np.array([getattr(each, name) for each in series], dtype=float)
        axes.plot(values, marker="o", markersize=3, label=label, **style)

    line(left, "model_metric", "model", color=INK)
    line(left, "metric", "its circuit", color=HELPS)
    line(left, "empty_metric", "everything ablated", color=PLAIN, linestyle=":")
    line(right, "faithfulness", "its own circuit", color=HELPS)
    line(right, "baseline_faithfulness", "the baseline's circuit", color="#e08e0b")
    right.axhline(1, color=PLAIN, linewidth=0.7, linestyle=":")
    for axes, title in [(left, series[0].metric_name), (right, "Faithfulness")]:
        for place in (place for place, each in enumerate(series) if each.failed):
            axes.axvspan(place - 0.5, place + 0.5, color=HURTS, alpha=0.12, linewidth=0)
        axes.set(title=title, xlim=(-0.5, len(series) - 0.5))
        axes.legend(fontsize=8)
        _name_checkpoints(axes, series, 10)
    return picture


@mpl.rc_context(STYLE)
def edge_heat(series: list[Finding]) -> Picture | None:
    """Each strong edge's share of each checkpoint's circuit, in the order in which the edges first appear."""
    shares = [
        dict(zip(each.edges, np.array(each.scores) / (np.abs(each.scores).sum() or 1), strict=True))
        if each.learned
        else {}
        for each in series
    ]
    places: dict[str, int] = {}
    for found in shares:
        for place, edge in enumerate(found):
            places[edge] = min(place, places.get(edge, place))
    strongest = set(sorted(places, key=places.__getitem__)[:HEAT_EDGES])
    if not (edges := [edge for edge in places if edge in strongest]):
        return None
    table = np.array([[found.get(edge, np.nan) for found in shares] for edge in edges])
    picture = Picture((min(11, 4 + 0.6 * len(series)), 1.3 + 0.16 * len(edges)), layout="constrained")
    axes, most = picture.add_subplot(facecolor="#d9dce1"), np.nanmax(np.abs(table))
    image = axes.imshow(table, cmap="RdBu", vmin=-most, vmax=most, aspect="auto", interpolation="none")
    axes.set_yticks(range(len(edges)), edges, size=8)
    picture.colorbar(image, label="share of the circuit's scores (grey: not in it)", shrink=0.8)
    _name_checkpoints(axes, series, MOST_LABELS)
    return picture


def _name_checkpoints(axes: Any, series: list[Finding], most: int) -> None:
    places = [
        int(x)
        for x in MaxNLocator(most, integer=True, min_n_ticks=1).tick_values(0, len(series) - 1)
        if x in range(len(series))
    ]
    names = [series[place].origin.label.replace("@", "/").rpartition("/")[2][-20:] for place in places]
    axes.set_xticks(places, names, rotation=30, ha="right", size=8)
