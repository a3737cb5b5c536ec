"""An attribution graph as the JSON that Neuronpedia's viewer, and circuit-tracer's, take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .names import parse

if TYPE_CHECKING:
    from .graph import AttributionGraph


def viewer_json(graph: AttributionGraph, slug: str) -> dict[str, Any]:
    """The viewer is for pruned graphs, so one that is not is pruned as usual."""
    graph = graph if "pruned" in graph.details else graph.prune()
    order, shares = np.argsort(-graph.influence, kind="stable"), np.zeros(len(graph.nodes))
    shares[order] = graph.influence[order].cumsum() / max(graph.influence.sum(), 1e-30)
    nodes = [
        _node(graph, name) | {"influence": share} for name, share in zip(graph.nodes, shares.tolist(), strict=True)
    ]
    ids, edges = [node["node_id"] for node in nodes], graph.adjacency.tocoo()
    groups = {
        name: [ids[graph.numbers[x]] for x in members if x in graph.numbers] for name, members in graph.groups.items()
    }
    about = {"slug": slug, "scan": graph.details["model"]["name"].rpartition("/")[2], "schema_version": 1}
    about |= {
        "prompt_tokens": graph.tokens,
        "prompt": "".join(graph.tokens),
        "node_threshold": graph.details["pruned"]["nodes"],
    }
    return {
        "metadata": about,
        "qParams": {"supernodes": [[name, *members] for name, members in groups.items() if members]},
        "nodes": nodes,
        "links": [
            {"source": ids[source], "target": ids[target], "weight": weight}
            for source, target, weight in zip(edges.col.tolist(), edges.row.tolist(), edges.data.tolist(), strict=True)
        ],
    }


def _node(graph: AttributionGraph, name: str) -> dict[str, Any]:
    kind, layer, number, at = parse(name)
    place, top = graph.numbers[name], len(graph.details["error_shares"]) + 1
    at, number = len(graph.tokens) - 1 if at is None else at, number or 0

    def fields(node_id: str, js_id: str, level: object, feature: int, kind: str, label: str = "") -> dict[str, Any]:
        named = {"node_id": node_id, "jsNodeId": js_id, "layer": str(level), "feature": feature}
        return named | {"ctx_idx": at, "feature_type": kind, "clerp": label}

    if kind == "input":
        token = graph.details["ids"][at]
        return fields(f"E_{token}_{at}", f"E_{token}-{at}", "E", at, "embedding")
    if kind == "error":  # circuit-tracer's own ids for these can be those of layer 0's features.
        return fields(f"{layer}_-1_{at}", f"{layer}_{at}-0", layer, -1, "mlp reconstruction error")
    if kind == "logit":
        chance = float(graph.probabilities[place])
        own = fields(
            f"{top}_{number}_{at}",
            f"L_{number}-{at}",
            top,
            number,
            "logit",
            f'Output "{graph.label(name)}" (p={chance:.3f})',
        )
        return own | {"token_prob": chance, "is_target_logit": name == next(iter(graph.details["logits"]))}
    total = (layer or 0) + number
    own = fields(
        f"{layer}_{number}_{at}",
        f"{layer}_{number}-0",
        layer,
        total * (total + 1) // 2 + number,
        "cross layer transcoder",
    )
    return own | {"activation": float(graph.activations[place])}
