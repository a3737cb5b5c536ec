"""A circuit as boxes and curves, in pixels with the input at the bottom. The page and the figures both draw this."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..engine.site_names import layer_and_kind
from ..features.bases.names import Node
from ..graph import Circuit
from ..graph.names import short

type Drawing = dict[str, Any]
"""`nodes` (name, label, kind, x, y, width), `links` (edge, source, target, port, points), `rows`, `width`, `height`.
With positions, there are also `positions` (label, text, x, y)."""

COLUMN, ROW, BOX, HALF_HEIGHT, MARGIN = 62, 54, 44, 10, 64
MOST_FIXED_COLUMNS, FEATURE_ROW, LONGEST_LABEL = 16, 1070, 24
CELL, IN_A_CELL = 50, 4
PORTS = {"q": -13, "k": 0, "v": 13}


def lay_out_edges(circuit: Circuit, span_tokens: Sequence[str] = ()) -> Drawing:
    """A row for each layer that has a node. Few heads keep their own columns, so that drawings can be compared."""
    graph = circuit.graph
    if graph.spans and len(circuit):
        return _lay_out_positions(circuit, span_tokens)
    inner = [name for name in circuit.nodes if name not in ("input", "logits")]
    heads: dict[int, list[str]] = {layer: [] for layer in sorted({int(name[1:].split(".")[0]) for name in inner})}
    for name in (name for name in inner if name[0] == "a"):
        heads[int(name[1:].split(".")[0])].append(name)
    fixed = graph.granularity != "layer" and graph.n_heads <= MOST_FIXED_COLUMNS
    columns = max(3, graph.n_heads if fixed else max(map(len, heads.values()), default=1))
    middle, top = MARGIN + COLUMN * columns / 2, len(heads) + 1.5
    nodes = [_box("input", "input", "end", middle, top + 0.1, 70), _box("logits", "logits", "end", middle, 0.5, 70)]
    rows = []
    for row, (layer, names) in enumerate(heads.items(), 1):
        rows.append({"label": f"layer {layer}", "y": ROW * (top - row + 0.2)})
        for place, name in enumerate(names):
            column = int(name.partition(".h")[2]) if fixed else place + (columns - len(names)) / 2
            label = short(name)
            nodes.append(_box(name, label, "head", MARGIN + COLUMN * (column + 0.5), top - row + 0.2))
        if f"m{layer}" in inner:
            x = MARGIN + COLUMN * (columns + 0.7)
            nodes.append(_box(f"m{layer}", f"MLP {layer}", "mlp", x, top - row + 0.2 - 0.4 * (not graph.parallel), 56))
    ends = []
    for edge, (sender, receiver) in enumerate(zip(*graph.ends(circuit.indices)[1:], strict=True)):
        port = _port(graph.receivers[receiver])
        targets = graph.nodes_behind(receiver)
        ends += [(edge, graph.senders[sender], target, port) for target in targets]
    return _joined(nodes, ends, rows, MARGIN + COLUMN * (columns + 2), ROW * (top + 0.6))


def _lay_out_positions(circuit: Circuit, span_tokens: Sequence[str]) -> Drawing:
    """A column for each position that has a node, over its text. A key or value enters its head where that writes."""
    graph, edges = circuit.graph, list(zip(*(end.tolist() for end in circuit.graph.ends(circuit.indices)), strict=True))
    writes_at = defaultdict(set)
    for span, sender, _ in edges:
        writes_at[graph.senders[sender]].add(span)
    links = []
    for edge, (span, sender, receiver) in enumerate(edges):
        for target in graph.nodes_behind(receiver):
            later = sorted(x for x in writes_at[target] if x >= span or graph.positions != "token")
            for at in later if graph.crosses[receiver] and later else [span]:
                links.append((edge, (graph.senders[sender], span), (target, at), _port(graph.receivers[receiver])))
    cells = defaultdict(list)
    for name, span in sorted({end for _, *ends, _ in links for end in ends}, key=lambda end: graph.nodes.index(end[0])):
        kind = "end" if name in ("input", "logits") else "head" if name[0] == "a" else "mlp"
        cells[_level(name, graph.n_layers), span].append(
            (f"{name}@{graph.spans[span]}", short(name).replace("MLP ", "m"), kind)
        )
    ends = [(edge, *(f"{name}@{graph.spans[span]}" for name, span in both), port) for edge, *both, port in links]
    return on_grid(cells, ends, graph.n_layers, graph.spans, span_tokens)


def on_grid(
    cells: Mapping[tuple[int, int], list[tuple[str, str, str]]],
    ends: list[Any],
    n_layers: int,
    labels: Sequence[str],
    texts: Sequence[str],
    in_a_cell: int = IN_A_CELL,
) -> Drawing:
    """`cells` have the name, label and kind of each node at a level and position. `ends` are as `links` will be."""
    spans, levels = (sorted({cell[axis] for cell in cells}) for axis in (1, 0))
    fullest = [min(in_a_cell, max(len(cells.get((level, span), ())) for level in levels)) for span in spans]
    widths = [max(1.5, count + 0.3) * CELL for count in fullest]
    edges = list(accumulate(widths, initial=MARGIN))
    middles, nodes, rows, y = (
        {span: (left + right) / 2 for span, (left, right) in zip(spans, pairwise(edges), strict=True)},
        [],
        [],
        0.5,
    )
    for level in reversed(levels):
        rows += [{"label": f"layer {level}", "y": ROW * y}] * (0 <= level < n_layers)
        for span in spans:
            own = cells.get((level, span), [])[::-1]
            for place, node in enumerate(own):
                line, turn = divmod(place, in_a_cell)
                offset = (min(in_a_cell, len(own) - line * in_a_cell) - 1) / 2 - turn
                nodes.append(_box(*node, middles[span] + CELL * offset, y + 0.55 * line))
        y += 0.3 + 0.55 * max(math.ceil(len(cells.get((level, span), ())) / in_a_cell) for span in spans)
    columns = [
        {"label": labels[x], "text": _clipped(texts[x]) if texts else "", "x": round(middles[x]), "y": round(ROW * y)}
        for x in spans
    ]
    return _joined(nodes, ends, rows, edges[-1] + 10, ROW * (y + 0.6)) | {"positions": columns}


def _level(node: str, n_layers: int) -> int:
    return {"input": -1, "logits": n_layers}[node] if node in ("input", "logits") else int(node[1:].partition(".")[0])


def _port(receiver: str) -> str:
    return receiver[-2] if receiver.endswith(">") else ""


def _clipped(text: str) -> str:
    text = text.strip(" ").replace("\n", "⏎")
    return text if len(text) <= 11 else f"{text[:10]}…"


def lay_out_features(effects: Mapping[str, float], edges: Sequence[str]) -> Drawing:
    """Sites from the bottom up, each with its strongest nodes in the middle of its rows."""
    by_site = defaultdict(list)
    for name in effects:
        by_site[Node.parse(name).site].append(name)
    labels = {name: name.partition(".")[2][:LONGEST_LABEL] for name in effects}
    box = max([70, *(7 * len(label) for label in labels.values())])
    column = box + 6
    in_a_row = FEATURE_ROW // (2 * column) * 2
    fullest = min(in_a_row, max([4, *map(len, by_site.values())]))
    width = MARGIN + column * (fullest + fullest % 2) + 20
    middle, y = (width + MARGIN - 20) / 2, 0.5
    nodes, rows = [_box("logits", "logits", "end", middle, y, 70)], []
    for site in sorted(by_site, key=layer_and_kind, reverse=True):
        rows.append({"label": site, "y": ROW * (y + 1)})
        for place, name in enumerate(by_site[site]):
            line, turn = divmod(place, in_a_row)
            offset = (turn // 2 + 0.5) * (-1) ** turn
            kind = "error" if Node.parse(name).index is None else "feature"
            nodes.append(_box(name, labels[name], kind, middle + column * offset, y + 1 + 0.5 * line, box))
        y += 0.5 + 0.5 * math.ceil(len(by_site[site]) / in_a_row)
    ends = [(number, *name.split("->"), "") for number, name in enumerate(edges)]
    return _joined(nodes, ends, rows, width, ROW * (y + 0.6))


def strengths(effects: Sequence[float] | None, count: int) -> list[float]:
    """From 0 to 1, for lines' widths. Without effects, edges fade in their order."""
    sizes = 1 / np.arange(1, count + 1) if effects is None else np.abs(effects)
    return ((sizes / (sizes.max(initial=0) or 1)) ** 0.6).round(3).tolist()


def faintest(count: int) -> float:
    """The opacity of the weakest of this many lines: a few must all be seen, and many must not hide the strong."""
    return min(0.4, 2.5 / math.sqrt(max(1, count)))


def _box(name: str, label: str, kind: str, x: float, row: float, width: float = BOX) -> dict[str, Any]:
    return {"name": name, "label": label, "kind": kind, "x": round(x), "y": round(ROW * row), "width": width}


def _joined(nodes: list[dict[str, Any]], ends: list[Any], rows: list[Any], width: float, height: float) -> Drawing:
    at, links = {node["name"]: node for node in nodes}, []
    for edge, source, target, port in ends:
        x0, y0, y1 = at[source]["x"], at[source]["y"] - HALF_HEIGHT, at[target]["y"] + HALF_HEIGHT
        # A wide box takes its lines across its width, and a line along one column bows past the boxes between.
        x1 = at[target]["x"] + PORTS.get(port, 0.4 * at[target]["width"] * math.tanh((x0 - at[target]["x"]) / 250))
        rise, bow = (
            min(90, 0.5 * abs(y0 - y1) + 8),
            min(75, 0.25 * (y0 - y1)) * (x0 == at[target]["x"] and y0 - y1 > ROW),
        )
        points = [x0, y0, x0 + bow, y0 - rise, x1 + bow, y1 + rise, x1, y1]
        links.append(
            {"edge": edge, "source": source, "target": target, "port": port, "points": [round(x) for x in points]}
        )
    return {"nodes": nodes, "links": links, "rows": rows, "width": round(width), "height": round(height)}
