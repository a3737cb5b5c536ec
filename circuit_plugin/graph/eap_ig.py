"""The graph files of the EAP-IG library, which the Mechanistic Interpretability Benchmark also takes.

Their names are ours, but under grouped-query attention each query head has its own k and v inputs.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from math import isnan
from typing import Any

import numpy as np

from ..errors import InputError, choose
from .circuit import Circuit
from .graph import Graph
from .provenance import Provenance
from .ranking import Ranking
from .storage import header
from .tables import EDGES_AT_ONCE

OURS = "circuit_plugin"
"""Their reader ignores this key."""
MAX_EDGES = 50_000_000
MEMBERSHIP = "membership of the circuit"
"""What a file without any scores is ranked by."""


def from_graph_json(stored: dict[str, Any], model: Graph | None = None) -> Ranking:
    """The scores, ranked by size, with the file's own edges as the ranking's circuit.

    A file that scores only nodes ranks each edge by the weaker of its ends, so that the best edges are those among
    the best nodes. `model` is the graph of the model that they are for. The file does not say whether that has
    grouped queries.
    """
    config, own = stored["cfg"], stored.get(OURS)
    layers, heads = int(config["n_layers"]), int(config["n_heads"])
    if not 0 < 1.5 * (layers * heads) ** 2 < MAX_EDGES:
        raise InputError(f"It is for {layers:,} layers of {heads:,} heads, which is over {MAX_EDGES:,} edges, or none.")
    theirs = Graph(layers, heads, heads, bool(config["parallel_attn_mlp"]))
    graph = model or (Graph(**{**own["graph"], "spans": ()}) if own else theirs)
    if _ungrouped(graph) != theirs:
        raise InputError(f"It is for {theirs}, and the model has {graph}.")
    nodes = {name: x if isinstance(x, dict) else {"in_graph": x} for name, x in stored["nodes"].items()}
    if any(node.get(key) is not None for node in nodes.values() for key in ("neurons", "neurons_scores")):
        raise InputError("It is a circuit of neurons, which has no edges of its own. Give one of whole nodes.")
    for name in nodes.keys() - set(theirs.nodes):
        choose("node", name, theirs.nodes)
    listed, edges = theirs.indices(stored["edges"]), stored["edges"].values()
    scores, kept = np.zeros(len(theirs)), np.zeros(len(theirs), dtype=bool)
    scores[listed], kept[listed] = [edge["score"] for edge in edges], [edge["in_graph"] == 1 for edge in edges]
    # Their library writes NaN for a node that it has not scored.
    node_scores = {name: x for name, node in nodes.items() if (x := node.get("score")) is not None and not isnan(x)}
    if not np.isfinite([*scores, *node_scores.values()]).all():
        raise InputError("Some of its scores are not numbers.")
    members = np.array([nodes.get(name, {}).get("in_graph") == 1 for name in theirs.senders])
    among_members = _ends(theirs, members, True).min(0) > 0
    if not (own or kept.any()) and members[1:].any():
        kept = among_members

    target = _targets(graph)
    copies, counts = np.bincount(target), np.bincount(target, kept)
    if own or scores.any():
        # Our own files repeat a shared input's score. Theirs divide it among the query heads.
        ranking = Ranking.by_magnitude(graph, np.bincount(target, scores) / (copies if own else 1))
    elif any(node_scores.values()):
        ranking = _ranked_by_nodes(graph, node_scores)
    elif kept.any():
        order = np.argsort(counts == 0, kind="stable")
        ranking = Ranking(graph, np.zeros(len(graph)), order, {"ranked_by": MEMBERSHIP})
    else:
        raise InputError("It has no scores, and no edge or node is in its circuit. Save it after attribution.")
    known: Provenance = own["provenance"] if own else {"imported": "EAP-IG graph", "sign": "not stated in the file"}
    ranking = replace(ranking, node_scores=node_scores or None).with_provenance({**known, "eap_ig_cfg": config})
    if not (own or kept.any()):
        return ranking.with_provenance({"scores_only": True})
    # Among whole nodes, a head that is left out sends nothing, and so it may as well get a shared input.
    if ((counts > 0) & (counts < copies)).any() and not np.array_equal(kept, among_members):
        return ranking  # It keeps a shared input for only some of its heads, which this graph cannot do.
    chosen = ranking.order[counts[ranking.order] > 0]
    return replace(ranking, circuit=Circuit(graph, chosen, ranking.scores[chosen], ranking.provenance))


def _ranked_by_nodes(graph: Graph, node_scores: dict[str, float]) -> Ranking:
    """As in their library, a node without a score is in every circuit."""
    sizes = np.abs([node_scores.get(name, np.inf) for name in graph.senders])
    ends = _ends(graph, sizes, np.inf)
    scores = np.minimum(ends.min(0), sizes[np.isfinite(sizes)].max())
    order = np.lexsort((-ends.max(0), -ends.min(0)))
    return Ranking(graph, scores, order, {"ranked_by": "the lower absolute score of its two nodes"})


def _ends(graph: Graph, values: np.ndarray, logits: float) -> np.ndarray:
    """From a value for each sender, those of each edge's two ends. A shared input has its best head's."""
    at_receivers = graph.best_behind(values, logits)
    _, senders, receivers = graph.ends(np.arange(len(graph)))
    return np.stack([values[senders], at_receivers[receivers]])


def graph_json(circuit: Circuit, ranking: Ranking | None = None) -> Iterator[str]:
    """The file's text, in pieces: it lists every edge of the graph."""
    import pyarrow as pa
    import pyarrow.compute as pc

    graph, scores, kept, nodes = _expanded(circuit, ranking)
    node_scores = (ranking and ranking.node_scores) or {}
    if not np.isfinite(scores).all():
        raise InputError("Some of the scores are not numbers, which JSON cannot hold.")
    stored: dict[str, Any] = {
        "cfg": _config(circuit),
        "nodes": {
            name: {"in_graph": name in nodes} | ({"score": node_scores[name]} if name in node_scores else {})
            for name in graph.nodes
        },
    }
    if not ("imported" in circuit.provenance and graph == circuit.graph):
        ranks: Provenance = {"scores": "ranks"} if ranking is not None and not ranking.is_ordered_by_size else {}
        stored[OURS] = header("ranking", circuit.graph, circuit.provenance | ranks)
    yield json.dumps(stored, allow_nan=False).removesuffix("}") + ', "edges": {'
    for start in range(0, len(graph), EDGES_AT_ONCE):
        edges = np.arange(start, min(start + EDGES_AT_ONCE, len(graph)))
        # Edge names need no escapes. Arrow writes a float in its shortest exact form, and a flag as JSON does.
        score, member = (pa.array(values).cast(pa.string()) for values in (scores[edges].astype(float), kept[edges]))
        parts = ['"', graph.name_column(edges), '": {"score": ', score, ', "in_graph": ', member, "}"]
        entries = pa.ListArray.from_arrays([0, len(edges)], pc.binary_join_element_wise(*parts, ""))
        yield ", " * bool(start) + pc.binary_join(entries, ", ")[0].as_py()
    yield "}}"


def to_graph_tensors(circuit: Circuit, ranking: Ranking | None = None) -> dict[str, Any]:
    """What their `.pt` files hold. Their reader goes by the order of senders and receivers, which is ours."""
    import torch

    graph, scores, kept, nodes = _expanded(circuit, ranking)
    is_edge = np.arange(len(graph.senders)) < graph.n_read[:, None]

    def table(values: np.ndarray) -> torch.Tensor:
        cells = np.zeros(is_edge.shape, dtype=values.dtype)
        cells[is_edge] = values
        return torch.from_numpy(cells).T.contiguous()

    return {
        "cfg": _config(circuit),
        "src_nodes": graph.senders,
        "dst_nodes": graph.receivers,
        "edges_scores": table(scores.astype(np.float32)),
        "edges_in_graph": table(kept),
        "nodes_in_graph": torch.tensor([name in nodes for name in graph.senders]),
    }


def _expanded(circuit: Circuit, ranking: Ranking | None) -> tuple[Graph, np.ndarray, np.ndarray, set[str]]:
    graph = circuit.graph
    if graph != graph.finest:
        raise InputError("EAP-IG's files have separate q, k and v inputs and no positions. Find the circuit that way.")
    theirs, scores = _ungrouped(graph), np.zeros(len(graph))
    scores[circuit.indices] = 1 if circuit.scores is None else circuit.scores
    target, scores = _targets(graph), scores if ranking is None else ranking.ordering_scores()
    return theirs, scores[target], circuit.kept[target], {*circuit.nodes, "logits"}


def _config(circuit: Circuit) -> dict[str, Any]:
    graph, provenance = circuit.graph, circuit.provenance
    if "eap_ig_cfg" in provenance:
        return provenance["eap_ig_cfg"]
    if not (width := provenance.get("model", provenance).get("d_model")):
        raise InputError("The circuit does not record its model's width, which the file needs. Make it from a model.")
    shape = {"n_layers": graph.n_layers, "n_heads": graph.n_heads, "parallel_attn_mlp": graph.parallel}
    return {**shape, "d_model": width}


def _ungrouped(graph: Graph) -> Graph:
    if graph.attention_inputs != "head":
        raise InputError(f"That format gives each head its own inputs, and this model has {graph}. Export a table.")
    return replace(graph, n_kv_heads=graph.n_heads, coupled=False)


def _targets(graph: Graph) -> np.ndarray:
    """For each edge of their graph, the number of the edge of ours that it is part of."""
    shared = np.arange(graph.n_heads) // (graph.n_heads // graph.n_kv_heads)
    layer = np.concatenate(
        [np.arange(graph.n_heads), graph.n_heads + shared, graph.n_heads + graph.n_kv_heads + shared, [graph.n_qkv]]
    )
    receivers = np.append(np.add.outer(np.arange(graph.n_layers) * (graph.n_qkv + 1), layer), len(graph.receivers) - 1)
    return np.concatenate([graph.into(receiver) for receiver in receivers])
