"""Heat maps, the logit lens, and the summary diagram of an explanation."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.ticker import MaxNLocator

from ..graph.names import short
from ..picture import DASHES, HELPS, HURTS, INK, PLAIN, STYLE, Picture

MOST_ROWS, MOST_TICKS = 40, 40
BOX_WIDTH, BOX_HEIGHT, COLUMN, ROW = 152, 64, 190, 95
"""In hundredths of an inch."""
MOST_LINKS, MOST_NAMED = 22, 8


@mpl.rc_context(STYLE)
def heat_map(title: str, nodes: Sequence[str], spans: Sequence[str], effects: np.ndarray) -> Picture:
    rows, columns, table, across, down = _grid(nodes, spans, effects)
    size = 1.9 + 0.3 * min(max(len(columns), 8), MOST_TICKS), 1.5 + 0.24 * min(len(rows), MOST_TICKS)
    picture = Picture(size, layout="constrained")
    axes, colours = picture.subplots(), LinearSegmentedColormap.from_list("effect", [HURTS, "white", HELPS])
    image = axes.imshow(
        table, cmap=colours.with_extremes(bad="#eeeeee"), norm=CenteredNorm(), aspect="auto", origin="lower"
    )
    for axis, labels in [(axes.xaxis, columns), (axes.yaxis, rows)]:
        step = -(-len(labels) // MOST_TICKS)
        axis.set_ticks(range(0, len(labels), step), labels[::step])
    if max(map(len, columns)) > 3:
        axes.tick_params("x", labelrotation=45, labelrotation_mode="xtick")
    axes.set(xlabel=across, ylabel=down)
    picture.suptitle(title, size=10)
    picture.colorbar(image, aspect=30)
    return picture


def _grid(
    nodes: Sequence[str], spans: Sequence[str], effects: np.ndarray
) -> tuple[list[str], list[str], np.ndarray, str, str]:
    """The labels of the rows and the columns, the cells, and what the columns and the rows are."""
    if spans:
        has_heads = any(".h" in node for node in nodes) and len(nodes) > MOST_ROWS
        shown = np.sort(np.argsort(-np.abs(effects).max(1))[:MOST_ROWS]) if has_heads else np.arange(len(nodes))
        down = f"the {MOST_ROWS} strongest heads" if has_heads else ""
        return [short(nodes[row]) for row in shown.tolist()], list(spans), effects[shown], "position", down
    cells = [(int(node[1:].partition(".")[0]), node.partition(".h")[2] or "MLP") for node in nodes if node != "input"]
    columns = sorted({column for _, column in cells}, key=lambda column: (len(column), column))
    table = np.full((1 + max((layer for layer, _ in cells), default=0), max(1, len(columns))), np.nan)
    for (layer, column), effect in zip(cells, effects[[node != "input" for node in nodes], 0], strict=True):
        table[layer, columns.index(column)] = effect
    return [*map(str, range(len(table)))], columns or [""], table, "head" * (columns != ["MLP"]), "layer"


@mpl.rc_context(STYLE)
def lens_curves(sites: list[str], name: str, metric: list[float], probability: list[float | None]) -> Picture:
    curves = {name: metric} | ({} if probability[0] is None else {"The answer's probability": probability})
    picture = Picture((3.7 * len(curves), 2.6), layout="constrained")
    for axes, (title, values) in zip(picture.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        axes.plot(range(len(sites)), values, "o-", color=HELPS, markersize=3)
        axes.set(title=title, xlabel="layers run")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return picture


@mpl.rc_context(STYLE)
def summary_diagram(data: dict[str, Any]) -> Picture:
    """Groups from left to right, each after those that feed it. Links from the input and the first MLP, which nearly
    every group has, are pale."""
    groups, links, gap = {group["name"]: group for group in data["groups"]}, data["links"][:MOST_LINKS], data["gap"]
    columns = _columns(list(groups)[::-1], links)
    tallest = max(2, *map(len, columns))
    width, height = COLUMN * (len(columns) - 1) + BOX_WIDTH + 20, ROW * tallest + 70
    picture = Picture((width / 100, height / 100))
    axes = picture.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    boxes, centres = {}, {}
    for across, names in enumerate(columns):
        for down, name in enumerate(names):
            # Neighbouring columns stand at different heights, so that a link that passes one clears its box.
            wave = 0.55 * ROW * (-1) ** across if len(names) == 1 and 0 < across < len(columns) - 1 else 0
            x, y = centres[name] = (
                10 + BOX_WIDTH / 2 + COLUMN * across,
                ROW * (down + 0.5 + (tallest - len(names)) / 2) + 20 + wave,
            )
            boxes[name] = _box(axes, x, y, name, groups.get(name))
    for link in reversed(links):
        if link["from"] in boxes and link["to"] in boxes:
            share, is_pale = min(1.0, abs(link["effect"]) / gap), link["from"] in ("input", "the first MLP")
            bend = {"q": -0.12, "k": 0.12, "v": 0.0, "": 0.0}[link["port"]]
            style: dict[str, Any] = {
                "linestyle": DASHES[link["port"]],
                "linewidth": 0.6 + 3 * share**0.8,
                "alpha": 0.3 if is_pale else 0.9,
            }
            ends: dict[str, Any] = {
                "patchA": boxes[link["from"]],
                "patchB": boxes[link["to"]],
                "connectionstyle": f"arc3,rad={bend}",
            }
            colour = HELPS if link["effect"] > 0 else HURTS
            axes.add_patch(
                FancyArrowPatch(
                    centres[link["from"]],
                    centres[link["to"]],
                    arrowstyle="-|>",
                    mutation_scale=9,
                    color=colour,
                    **style,
                    **ends,
                )
            )
    keys = [Line2D([], [], color=HELPS, label="helps"), Line2D([], [], color=HURTS, label="hurts")]
    words = {"q": "into queries", "k": "into keys", "v": "into values, MLPs or the logits"}
    keys += [Line2D([], [], color=PLAIN, linestyle=DASHES[port], label=label) for port, label in words.items()]
    axes.legend(handles=keys, loc="lower center", ncols=len(keys) if width > 650 else 3, fontsize=8, borderpad=0)
    return picture


def _columns(names: list[str], links: list[dict[str, Any]]) -> list[list[str]]:
    """`names` are from the shallowest on. A link to a shallower group does not move it."""
    column = dict[str, int]()
    for name in names:
        column[name] = 1 + max((column.get(link["from"], -1) for link in links if link["to"] == name), default=-1)
    # Each goes as far right as it can, next to what it feeds.
    last = max(column.values(), default=0)
    for place, name in reversed(list(enumerate(names))):
        fed = [column[link["to"]] for link in links if link["from"] == name and link["to"] in names[place:]]
        column[name] = min(fed, default=last + 1) - 1 if name != "the first MLP" else -1
    first = [] if "the first MLP" in column else [["input"]]
    return [*first, *([x for x in names if column[x] == place] for place in sorted(set(column.values()))), ["logits"]]


def _box(axes: Any, x: float, y: float, name: str, group: dict[str, Any] | None) -> FancyBboxPatch:
    width, height = (BOX_WIDTH, BOX_HEIGHT) if group else (64, 28)
    fill = "#e8f1f9" if group and group["role"] else "#f1f3f6"
    style: dict[str, Any] = {"facecolor": fill, "edgecolor": INK, "linewidth": 0.6, "zorder": 3}
    box = axes.add_patch(
        FancyBboxPatch((x - width / 2, y - height / 2), width, height, "round,pad=0,rounding_size=6", **style)
    )
    text = {"ha": "center", "va": "center", "color": INK, "zorder": 4}
    if group is None:
        axes.text(x, y, name, weight="bold", size=9, **text)
        return box
    title = name if group["role"] or name.startswith("the") else name.split()[0]
    names = [short(node).replace("MLP ", "m") for node in group["nodes"]]
    listed = " ".join(names[:MOST_NAMED]) + f" +{len(names) - MOST_NAMED}" * (len(names) > MOST_NAMED)
    looks = next((place for place, share in group["attends_to"].items() if share >= 0.15), None)
    places = [place.removeprefix("the ").removeprefix("a ") for place in (group["at"], looks) if place]
    axes.text(x, y - 21, title, weight="bold", size=8, **text)
    axes.text(x, y - 1, textwrap.fill(listed, 23), size=8, linespacing=1.05, **text)
    where = textwrap.shorten(" → ".join(places) if looks else "".join(f"at {x}" for x in places), 32, placeholder="…")
    axes.text(x, y + 22, where, size=6.5, **text | {"color": PLAIN})
    return box
