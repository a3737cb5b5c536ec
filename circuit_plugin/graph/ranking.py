"""A ranking: one score for each edge of a graph, and the order in which circuits take them."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import whole_number
from ..files import PathLike, atomic, open_to_seek
from .circuit import Circuit
from .display import SHOWN_ROWS, html_table
from .graph import Graph
from .provenance import Provenance
from .storage import header, read_header, reading

if TYPE_CHECKING:
    import pyarrow as pa
    from jaxtyping import Float, Int

DEFAULT_EDGES = 300
_KEY = b"circuit_plugin"


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Mapping[str, float]):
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
        return cls(graph, scores, np.argsort(-np.abs(scores), kind="stable"), {"ranked_by": "absolute score"})

    def __getitem__(self, edge: str) -> float:
        return float(self.scores[self.graph.indices([edge])[0]])

    def __contains__(self, edge: object) -> bool:
        try:
            self.graph.indices([str(edge)])
        except ValueError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.order))

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"Ranking({len(self):,} edges, by {self.provenance.get('method', 'score')})"

    def top(self, edges: int) -> Circuit:
        """The best `edges` edges, less those that then cannot affect the result. It warns if none is left."""
        return self._as_circuit().top(edges)

    def top_or_empty(self, edges: int) -> Circuit:
        """As `top`, for trying sizes: without the warning."""
        return self._as_circuit().top_or_empty(edges)

    def fill(self, edges: int) -> Circuit:
        """The largest of the `top` circuits that has at most `edges` edges once dead ones are removed."""
        sizes = range(min(whole_number("The number of edges", edges, least=0), len(self)), len(self) + 1)
        best = self.top_or_empty(sizes[bisect_right(sizes, edges, key=lambda size: len(self.top_or_empty(size))) - 1])
        return replace(best, provenance={**best.provenance, "edges_asked": int(edges)})

    def chosen(self, edges: int | None = None) -> Circuit:
        """The method's own circuit, unless it has none or another size is asked for."""
        # A graph that was exported at another size holds that circuit, and not the method's.
        own = self.provenance.get("edges_asked", self.provenance.get("options", {}).get("edges"))
        if self.circuit is not None and edges in (None, own):
            return self.circuit
        return self.top_or_empty(DEFAULT_EDGES if edges is None else edges)

    def ordering_scores(self) -> Float[np.ndarray, "edge"]:
        """For tools that sort by score: the scores if their sizes give the order, or else ranks from 1 down to 0."""
        return self.scores if self.is_ordered_by_size else 1 - np.argsort(self.order) / len(self)

    @property
    def is_ordered_by_size(self) -> bool:
        return self.provenance.get("ranked_by") == "absolute score" and "then_by" not in self.provenance

    def to_table(self) -> pa.Table:
        return self._as_circuit().to_table()

    def _repr_html_(self) -> str:
        first = self.order[:SHOWN_ROWS]
        return html_table(repr(self), Circuit(self.graph, first, self.scores[first]).to_table(), len(self))

    def _as_circuit(self) -> Circuit:
        return Circuit(self.graph, self.order, self.scores[self.order], self.provenance)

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
        columns = {"edge": list(self), "score": self.scores[self.order]}
        table = pa.table(columns, metadata={_KEY: json.dumps(details, allow_nan=False)})
        with atomic(path) as scratch:
            pq.write_table(table, scratch, compression="zstd", write_page_checksum=True)

    @classmethod
    def load(cls, path: PathLike) -> Ranking:
        import pyarrow.parquet as pq

        with reading("ranking", path), open_to_seek(path) as file:
            table = pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
            details = json.loads((table.schema.metadata or {})[_KEY])
            graph, provenance = read_header("ranking", details)
            order = graph.indices(table["edge"].to_pylist())
            if not np.array_equal(np.sort(order), np.arange(len(graph))):
                raise ValueError("it does not list each edge of its graph once")
            scores = table["score"].to_numpy()[np.argsort(order)]
            circuit = details["circuit"] and Circuit.from_dict(details["circuit"])
            return cls(graph, scores, order, provenance, circuit, details["node_scores"])
