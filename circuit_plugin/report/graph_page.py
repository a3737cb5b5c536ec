"""The page of an attribution graph: tokens across, layers up, and a slider for how far it is pruned."""

from collections import defaultdict
from typing import Any

import numpy as np

from ..errors import counted
from ..features.graphs.graph import AttributionGraph
from ..features.graphs.influence import normalised
from ..features.graphs.names import parse
from .layout import faintest, on_grid
from .pages import render, rounded

SHARES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
FIRST_SHOWN, MOST_NODES, EDGES_PER_NODE = 90, 320, 8
"""The page opens at the largest share with at most so many nodes. It draws each node's strongest incoming edges."""


def graph_page(graph: AttributionGraph) -> str:
    steps = [(share, graph.prune(share)) for share in SHARES]
    steps = [step for step in steps if len(step[1].nodes) - len(graph.tokens) <= MOST_NODES] or steps[:1]
    in_steps, edges = defaultdict[str, int](int), dict[tuple[str, str], list[Any]]()
    for bit, (_, pruned) in enumerate(steps):
        for name in pruned.nodes:
            in_steps[name] |= 1 << bit
        for source, target, weight, strength in _strongest_edges(pruned):
            edges.setdefault((source, target), [weight, strength, 0])[2] |= 1 << bit
    n_layers, cells = len(graph.details["error_shares"]), defaultdict(list)
    for name in in_steps:
        kind, layer, number, at = parse(name)
        level = {"input": -1, "logit": n_layers}.get(kind, layer or 0)
        label = {"feature": str(number), "error": "rest" if graph.details["transcoders"] is None else "error"}.get(kind)
        box = name, label or graph.label(name).strip(" ").replace("\n", "⏎")[:6], kind if label else "end"
        cells[level, len(graph.tokens) - 1 if at is None else at].append(box)
    positions = [str(position) for position in range(len(graph.tokens))]
    weights, sizes, members = map(list, zip(*edges.values(), strict=True)) if edges else ([], [], [])
    cards = graph.details.get("cards", {})
    view = {
        **on_grid(cells, [(edge, *ends, "") for edge, ends in enumerate(edges)], n_layers, positions, graph.tokens, 4),
        "edges": {"name": ["->".join(ends) for ends in edges], "sizes": members, "effect": rounded(weights)},
        "strengths": ((np.array(sizes) / max([*sizes, 1e-30])) ** 0.5).round(3).tolist(),
        "columns": [("effect", "Weight")],
        "sizes": [f"{share:.0%} of the influence: {counted(len(x.nodes), 'node')}" for share, x in steps],
        "faintest": [faintest(sum(each >> bit & 1 for each in members)) for bit in range(len(steps))],
        "start": max([0, *(place for place, (_, x) in enumerate(steps) if len(x.nodes) <= FIRST_SHOWN)]),
        "goal": next(iter(graph.details["logits"])),
        "attention": None,
        "about": {},
        "cards": {name: card for name in in_steps if (card := cards.get(name.partition("@")[0]))},
        "nodeEffects": {
            name: [rounded(float(graph.effects[graph.numbers[name]])), bits] for name, bits in in_steps.items()
        },
        "activations": {
            name: rounded(float(graph.activations[graph.numbers[name]]))
            for name in in_steps
            if parse(name).kind == "feature"
        },
        "groups": graph.groups,
        "key": repr([graph.groups, *(graph.details[name] for name in ("model", "transcoders", "ids"))]),
    }
    logits = [(label, graph.probabilities[graph.numbers[name]]) for name, label in graph.details["logits"].items()]
    return render("graph.html", graph=graph, view=view, logits=logits, edges_per_node=EDGES_PER_NODE)


def _strongest_edges(graph: AttributionGraph) -> list[tuple[str, str, float, float]]:
    """With each one's weight, and its share of its target's influence."""
    shares, importance, found = normalised(graph.adjacency), graph.influence + graph.probabilities, []
    for target, name in enumerate(graph.nodes):
        start, stop = graph.adjacency.indptr[target : target + 2]
        for cell in start + np.argsort(-shares.data[start:stop], kind="stable")[:EDGES_PER_NODE]:
            weight, source = float(graph.adjacency.data[cell]), graph.nodes[graph.adjacency.indices[cell]]
            found.append((source, name, weight, float(shares.data[cell] * importance[target])))
    return found
