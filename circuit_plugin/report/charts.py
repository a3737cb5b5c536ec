"""The charts of reports."""

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ..picture import HELPS, HURTS, INK, PLAIN, STYLE, Picture


@mpl.rc_context(STYLE)
def size_curves(
    points: list[dict[str, Any]], own: dict[str, Any], random: list[dict[str, Any]], size_key: str
) -> Picture:
    """Faithfulness, the metric and KL against size, with their intervals where there are any."""
    panels = {
        "faithfulness": (0, 1),
        "metric": (own["empty_metric"], own["model_metric"]),
        "kl": (own.get("empty_kl"), 0),
    }
    names = [name for name in panels if own[name] is not None]
    picture, points = Picture((3.7 * len(names), 2.8), layout="constrained"), [x for x in points if x[size_key]]
    for axes, name in zip(picture.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        known = [point for point in points if point[name] is not None]
        sizes, values = [point[size_key] for point in known], [point[name] for point in known]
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
        axes.plot(max(1, own[size_key]), own[name], "o", color=INK, label="this circuit")
        if drawn := [x for x in random if x[size_key] and x[name] is not None]:
            axes.plot([x[size_key] for x in drawn], [x[name] for x in drawn], "x", color=HURTS, label="random circuits")
        for level, word in zip(panels[name], ("empty", "model"), strict=True):
            if level is not None:
                axes.axhline(level, color=PLAIN, linewidth=0.7, linestyle=":")
                axes.annotate(word, (0.01, level), xycoords=("axes fraction", "data"), va="bottom", color=PLAIN, size=8)
        axes.margins(y=0.1)
        axes.set(
            xscale="log",
            xlabel=size_key,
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
