"""The page that shows an audit's findings over its checkpoints."""

from itertools import groupby, pairwise
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from ..graph.storage import has_signed_scores
from ..picture import HELPS, HURTS, INK, PLAIN, STYLE, Picture
from ..report.pages import render
from .failures import Failure
from .findings.finding import Finding
from .findings.verdict import outcome

HEAT_EDGES, MOST_LABELS = 40, 24
COMPARISONS = ("behaviour", "faithfulness", "circuit")


def overview_page(
    title: str,
    findings: list[Finding],
    failures: list[Failure],
    links: dict[tuple[str, str], dict[str, str]],
    methods: dict[str, str],
) -> str:
    """`links` has the pages of each checkpoint and task, and `methods` what each of the audit's methods runs."""
    sections = []
    for (task, method), group in groupby(
        sorted(findings, key=lambda x: (x.task, x.method)), lambda x: (x.task, x.method)
    ):
        series, rows = list(group), []
        for before, finding in pairwise([None, *series]):
            assert finding is not None
            old, new = (set(each.edges) if each and each.learned else set() for each in (before, finding))
            rows.append(
                {
                    "finding": finding,
                    "links": links.get((finding.checkpoint, task), {}) if finding.state == "current" else {},
                    "passed": [check for check in COMPARISONS if outcome(check, [finding]) == "passed"],
                    "not_judged": [check for check in COMPARISONS if outcome(check, [finding]) == "not judged"],
                    "gained": [edge for edge in finding.edges if edge in new and edge not in old] if before else [],
                    "lost": [edge for edge in before.edges if edge in old and edge not in new] if before else [],
                }
            )
        heat = edge_heat(series, has_signed_scores({"method": methods[method]}))
        sections.append({"task": task, "method": method, "rows": rows, "lines": over_checkpoints(series), "heat": heat})
    unaudited = list(dict.fromkeys(failure["checkpoint"] for failure in failures))
    present = [finding for finding in findings if not finding.is_absent]
    return render(
        "overview.html",
        title=title,
        sections=sections,
        failed=list(dict.fromkeys(each.checkpoint for each in present if each.failed)),
        judged=any(outcome("behaviour", [each]) == "passed" for each in present),
        count=len({*unaudited, *(each.checkpoint for each in present)}),
        unaudited=unaudited,
        failures=failures,
    )


@mpl.rc_context(STYLE)
def over_checkpoints(series: list[Finding]) -> Picture:
    picture = Picture((11, 3), layout="constrained")
    left, right, size = picture.subplots(1, 3, width_ratios=[3, 3, 2])

    def line(axes: Any, name: str, label: str, **style: Any) -> None:
        values = np.array([getattr(each, name) for each in series], dtype=float)
        axes.plot(values, marker="o", markersize=3, label=label, **style)

    line(left, "model_metric", "model", color=INK)
    line(left, "metric", "its circuit", color=HELPS)
    line(left, "empty_metric", "everything ablated", color=PLAIN, linestyle=":")
    line(right, "faithfulness", "its own circuit", color=HELPS)
    line(right, "baseline_faithfulness", "the baseline's circuit", color="#e08e0b")
    counts = [len(each.edges) if each.learned else np.nan for each in series]
    size.plot(counts, marker="o", markersize=3, label="its own circuit", color=HELPS)
    size.set_ylim(0, 1.1 * max(1, *(len(each.edges) for each in series)))
    right.axhline(0, color=PLAIN, linewidth=0.7, linestyle=":")
    right.axhline(1, color=PLAIN, linewidth=0.7, linestyle=":")
    for axes, title in [(left, series[0].metric_name), (right, "Faithfulness"), (size, "Edges")]:
        for place in (place for place, each in enumerate(series) if each.failed):
            axes.axvspan(place - 0.5, place + 0.5, color=HURTS, alpha=0.12, linewidth=0)
        axes.set(title=title, xlim=(-0.5, len(series) - 0.5))
        axes.legend(fontsize=8)
        _name_checkpoints(axes, series, 6)
    return picture


@mpl.rc_context(STYLE)
def edge_heat(series: list[Finding], signed: bool) -> Picture | None:
    """Each strong edge in each checkpoint's circuit, in the order in which the edges first appear.

    `signed` scores are effects, and show as shares. Others, such as a mask's, are nearly equal among the edges that
    were kept, so the edge's place in the circuit is shown instead.
    """
    values = [dict(zip(x.edges, _heat(x, signed), strict=True)) if x.learned else {} for x in series]
    places: dict[str, int] = {}
    for found in values:
        for place, edge in enumerate(found):
            places[edge] = min(place, places.get(edge, place))
    strongest = set(sorted(places, key=places.__getitem__)[:HEAT_EDGES])
    if not (edges := [edge for edge in places if edge in strongest]):
        return None
    table = np.array([[found.get(edge, np.nan) for found in values] for edge in edges])
    picture = Picture((min(11, 4 + 0.6 * len(series)), max(2.2, 1.3 + 0.16 * len(edges))), layout="constrained")
    axes, most = picture.add_subplot(facecolor="#d9dce1"), np.nanmax(np.abs(table))
    colours, scale = ("RdBu", Normalize(-most, most)) if signed else ("viridis", LogNorm(1, max(2, most)))
    image = axes.imshow(table, cmap=colours, norm=scale, aspect="auto", interpolation="none")
    axes.set_yticks(range(len(edges)), edges, size=8)
    meaning = "share of the circuit's scores" if signed else "place in the circuit"
    bar = picture.colorbar(image, label=f"{meaning}\n(grey: not in it)", shrink=0.8)
    if not signed:
        ticks = sorted({round(place) for place in np.geomspace(1, max(2, most), 5)})
        bar.set_ticks(ticks, labels=[f"{place:,}" for place in ticks])
        bar.minorticks_off()
        bar.ax.invert_yaxis()
    _name_checkpoints(axes, series, MOST_LABELS)
    return picture


def _heat(finding: Finding, signed: bool) -> np.ndarray:
    if not signed:
        return np.arange(1, len(finding.edges) + 1)
    return np.array(finding.scores) / (np.abs(finding.scores).sum() or 1)


def _name_checkpoints(axes: Any, series: list[Finding], most: int) -> None:
    places = [
        int(x)
        for x in MaxNLocator(most, integer=True, min_n_ticks=1).tick_values(0, len(series) - 1)
        if x in range(len(series))
    ]
    names = [series[place].origin.label.replace("@", "/").rpartition("/")[2][-20:] for place in places]
    axes.set_xticks(places, names, rotation=30, ha="right", size=8)
