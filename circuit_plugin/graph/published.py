"""Circuits from the literature, built from their groups of nodes and the connections between them."""

import tomllib
from itertools import product

import numpy as np

from ..errors import choose
from ..files import DATASETS
from .circuit import Circuit
from .graph import Graph


def published_circuit(name: str) -> Circuit:
    """The published circuit of GPT-2 small for "ioi" or "greater-than", by the ACDC paper's rules."""
    files = {path.stem: path for path in (DATASETS / "circuits").glob("*.toml")}
    spec = tomllib.loads(files[choose("published circuit", name, sorted(files))].read_text(encoding="utf-8"))
    graph = Graph(**spec["graph"])

    def nodes(names: list[str]) -> list[str]:
        return [node for name in names for node in (nodes(spec["groups"][name]) if name in spec["groups"] else [name])]

    edges = set()
    for connection in spec["connections"]:
        for sender, node in product(nodes(connection["from"]), nodes(connection["to"])):
            receivers = [f"{node}<{kind}>" for kind in connection.get("inputs", "qkv")] if "." in node else [node]
            ends = [(graph.senders.index(sender), graph.receivers.index(each)) for each in receivers]
            # Connections hold only where the model's order allows them.
            edges |= {graph.numbers(0, u, v) for u, v in ends if u < graph.n_read[v]}
    return Circuit(graph, np.array(sorted(edges)), provenance={"source": spec["source"]})
