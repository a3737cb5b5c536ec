"""One door for every file that holds edges."""

from __future__ import annotations

import gzip
import json
import zlib
from typing import Any

from ..errors import InputError
from ..files import PathLike, as_path
from .circuit import Circuit
from .eap_ig import MEMBERSHIP, from_graph_json
from .ranking import Ranking
from .storage import reading

MAX_JSON_BYTES = 2**31


def load_edges(path: PathLike, model: Any = None) -> Ranking | Circuit:
    """A ranking.parquet, a circuit.json, or a graph of EAP-IG or MIB as .json or .json.gz.

    Such a graph gives a ranking. If its model has grouped queries or a norm after attention, give that `model`,
    or a ranking or circuit of it.
    """
    source = as_path(path)
    ending = source.suffix.lower()
    if ending in (".pt", ".pth", ".pkl"):
        raise InputError(f"{path} is a pickle, and those are never opened. Save the graph with its `to_json`.")
    if ending not in (".json", ".gz"):
        return Ranking.load(source)
    with reading("circuit", path), source.open("rb") as file:
        try:
            content = (gzip.GzipFile(fileobj=file) if ending == ".gz" else file).read(MAX_JSON_BYTES)
        except (EOFError, zlib.error) as error:
            raise ValueError(error) from error
        stored = json.loads(content)
        if "cfg" not in stored:
            return Circuit.from_dict(stored)
        return from_graph_json(stored, None if model is None else model.graph.finest)


def as_circuit(edges: Ranking | Circuit, size: int | None = None) -> Circuit:
    """A ranking's own circuit or its best `size` edges; a circuit, or its first `size` edges."""
    if isinstance(edges, Ranking):
        if size is not None and edges.provenance.get("ranked_by") == MEMBERSHIP:
            raise InputError("The file has a circuit but no scores, so it has no other size. Leave out the edges.")
        marks_edges = "eap_ig_cfg" in edges.provenance and "scores_only" not in edges.provenance
        if size is None and marks_edges and edges.circuit is None:
            raise InputError(
                "The file keeps a key or value for only some of the heads that share it. Give a number of edges."
            )
        return edges.chosen(size)
    if not isinstance(edges, Circuit):
        raise InputError(f"Cannot use a {type(edges).__name__}. Give a ranking or a circuit.")
    return edges if size is None else edges.top(size)
