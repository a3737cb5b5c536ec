"""A ranking: one score for each edge of a graph, and the order in which circuits take them."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from ..errors import whole_number
from ..files import PathLike, atomic, open_to_seek
from .circuit import Circuit
from .display import SHOWN_ROWS, Tabular, html_table
from .graph import Graph
from .names import input_numbers, node_numbers
from .provenance import Provenance
from .storage import header, read_header, reading
from .tables import EDGES_AT_ONCE

if TYPE_CHECKING:
    import pyarrow as pa
    from jaxtyping import Float, Int

DEFAULT_EDGES = 300
_KEY = b"circuit_plugin"


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Mapping[str, float], Tabular):
    """Maps edge names to scores, and iterates from the best edge to the worst."""

    graph: Graph
    scores: Float[np.ndarray, "edge"]
    order: Int[np.ndarray, "edge"]
    """Every edge's number, best first. `provenance["ranked_by"]` gives the rule."""
    provenance: Provenance = field(default_factory=lambda: Provenance())
    circuit: Circuit | None = None
    """The method's own choice, where it makes one."""
    node_scores: dict[str, float] | None = None
    """A score for each node, from the methods that give one."""
    pair_scores: Float[np.ndarray, "pair edge"] | None = None
    """Each pair's own scores, if they were asked for. They are not saved."""

    @classmethod
    def by_magnitude(cls, graph: Graph, scores: Float[np.ndarray, "edge"]) -> Ranking:
        """Rank attributions: an edge that hurts the metric matters as much as one that helps."""
        return cls(graph, scores, falling_order(np.abs(scores)), {"ranked_by": "absolute score"})

    def __getitem__(self, edge: str) -> float:
        return float(self.scores[self.graph.indices([edge])[0]])

    def __contains__(self, edge: object) -> bool:
        try:
            self.graph.indices([str(edge)])
        except ValueError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.graph.names(self.order[part]) for part in self._parts(2**12))

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"Ranking({len(self):,} edges, by {self.provenance.get('method', 'score')})"

    def top(self, edges: int) -> Circuit:
        """The best `edges` edges, less those that then cannot affect the result. It warns if none is left."""
        return self._first(edges).top(edges)

    def top_or_empty(self, edges: int) -> Circuit:
        """As `top`, for trying sizes: without the warning."""
        return self._first(edges).top_or_empty(edges)

    def fill(self, edges: int) -> Circuit:
        """The largest of the `top` circuits that has at most `edges` edges once dead ones are removed."""
        least = most = min(whole_number("The number of edges", edges, least=0), len(self))
        while most < len(self) and len(self.top_or_empty(most)) <= edges:
            least, most = most, min(2 * most + 1, len(self))
        sizes = range(least, most + 1)
        best = self.top_or_empty(sizes[bisect_right(sizes, edges, key=lambda size: len(self.top_or_empty(size))) - 1])
        return replace(best, provenance={**best.provenance, "edges_asked": int(edges)})

    def into(self, node: str) -> Circuit:
        """Every edge into a node, or into one input such as "a9.h9<q>", best first and with its score."""
        return self._among(np.concatenate([self.graph.into(receiver) for receiver in input_numbers(self.graph, node)]))

    def out_of(self, node: str) -> Circuit:
        """Every edge that leaves a node, likewise."""
        graph, (sender,) = self.graph, node_numbers(self.graph, [node])
        spans, receivers = np.arange(graph.shape[0])[:, None], np.flatnonzero(graph.n_read > sender)
        return self._among(graph.numbers(spans, sender, receivers).reshape(-1))

    def _among(self, edges: np.ndarray) -> Circuit:
        edges = self.order[Circuit(self.graph, edges).kept[self.order]]
        return Circuit(self.graph, edges, self.scores[edges], self.provenance)

    def chosen(self, edges: int | None = None) -> Circuit:
        """The method's own circuit, unless it has none or another size is asked for."""
        # A graph that was exported at another size holds that circuit, and not the method's.
        own = self.provenance.get("edges_asked", self.provenance.get("options", {}).get("edges"))
        if self.circuit is not None and edges in (None, own):
            return self.circuit
        return self.top_or_empty(DEFAULT_EDGES if edges is None else edges)

    def ordering_scores(self) -> Float[np.ndarray, "edge"]:
        """For tools that sort by score: the scores if their sizes give the order, or else ranks from 1 down to 0."""
        return self.scores if self.is_ordered_by_size else 1 - self.places() / len(self)

    def places(self) -> Int[np.ndarray, "edge"]:
        """Each edge's place in the order."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(self))
        return places

    @property
    def is_ordered_by_size(self) -> bool:
        return self.provenance.get("ranked_by") == "absolute score" and "then_by" not in self.provenance

    def to_table(self) -> pa.Table:
        return self._first(len(self)).to_table()

    def _repr_html_(self) -> str:
        return html_table(repr(self), self._first(SHOWN_ROWS).to_table(), len(self))

    def _first(self, edges: int) -> Circuit:
        first = self.order[: whole_number("The number of edges", edges, least=0)]
        return Circuit(self.graph, first, self.scores[first], self.provenance)

    def _parts(self, size: int) -> list[slice]:
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def with_provenance(self, more: Provenance) -> Ranking:
        """The same ranking, and its own circuit, with more recorded about what made them."""
        provenance = self.provenance | more
        circuit = self.circuit
        if circuit is not None:
            circuit = replace(circuit, provenance=circuit.provenance | provenance)
        return replace(self, provenance=provenance, circuit=circuit)

    def save(self, path: PathLike) -> None:
        """Write the ranking as a Parquet table of `edge` and `score`, best first."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        details = {
            **header("ranking", self.graph, self.provenance),
            "circuit": None if self.circuit is None else self.circuit.to_dict(),
            "node_scores": self.node_scores,
        }
        columns = {"edge": pa.string(), "score": pa.from_numpy_dtype(self.scores.dtype)}
        schema = pa.schema(columns, metadata={_KEY: json.dumps(details, allow_nan=False)})
        options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
        with atomic(path) as scratch, pq.ParquetWriter(scratch, schema, compression="zstd", **options) as file:
            for edges in (self.order[part] for part in self._parts(EDGES_AT_ONCE)):
                file.write_table(pa.table([self.graph.name_column(edges), self.scores[edges]], schema=schema))

    @classmethod
    def load(cls, path: PathLike) -> Ranking:
        import pyarrow.parquet as pq

        with reading("ranking", path), open_to_seek(path) as file:
            stored = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
            details = json.loads((stored.schema_arrow.metadata or {})[_KEY])
            graph, provenance = read_header("ranking", details)
            parts = [
                (graph.column_indices(part["edge"]), part["score"].to_numpy())
                for part in stored.iter_batches(EDGES_AT_ONCE, columns=["edge", "score"], use_threads=False)
            ]
            order, ordered = (np.concatenate(column) for column in zip(*parts, strict=True))
            del parts
            if len(order) != len(graph) or not Circuit(graph, order).kept.all():
                raise ValueError("it does not list each edge of its graph once")
            scores = np.empty_like(ordered)
            scores[order] = ordered
            circuit = details["circuit"] and Circuit.from_dict(details["circuit"])
            return cls(graph, scores, order, provenance, circuit, details["node_scores"])


def falling_order(sizes: Float[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """The places of these sizes, none negative, from the largest. Equal ones keep their order."""
    if sizes.dtype != np.float32 or len(sizes) > 2**32:
        return np.argsort(-sizes, kind="stable")
    # Such floats order as their bits do. With its place in the low half, a key sorts ten times as fast as by argsort.
    keys = -sizes.view(np.int32).astype(np.int64) << 32
    keys |= np.arange(len(sizes))
    keys.sort()
    return np.bitwise_and(keys, 2**32 - 1, out=keys)
