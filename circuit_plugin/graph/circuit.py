"""A circuit: the edges that carry the clean run, while all others carry the ablated one."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, whole_number
from ..files import PathLike, as_path, write_text
from .display import SHOWN_ROWS, Tabular, html_table
from .graph import Graph
from .names import input_numbers, listed, node_numbers
from .positions import AS_NAMED, placed_on, with_named_positions
from .provenance import Provenance
from .storage import header, read_header, reading

if TYPE_CHECKING:
    import networkx as nx
    import pyarrow as pa
    from jaxtyping import Bool, Float, Int


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Tabular):
    graph: Graph
    indices: Int[np.ndarray, "n"]
    """The edges' numbers in the graph, best first where they come from a ranking."""
    scores: Float[np.ndarray, "n"] | None = None
    provenance: Provenance = field(default_factory=lambda: Provenance())

    @classmethod
    def from_edges(cls, model: Any, edges: Iterable[str], granularity: str = "qkv") -> Circuit:
        """Exactly these edges. `model` is a loaded model, or the `graph` of a ranking or circuit.

        Edges may all end in a position: a token's number as in `@7`, a span as in `@subject`, or `@subject[-1]`.
        """
        if isinstance(edges, str):
            raise InputError(f"edges is the one string {edges!r}. Give a list of edge names.")
        graph, edges = with_named_positions(given := _graph_of(model, granularity), list(edges))
        known = Provenance() if graph.spans == given.spans else Provenance(positions=AS_NAMED)
        if hasattr(model, "module"):
            known["d_model"] = model.module.config.get_text_config().hidden_size
        return cls(graph, graph.indices(dict.fromkeys(edges)), None, known)

    @classmethod
    def full(cls, model: Any) -> Circuit:
        graph = _graph_of(model)
        return cls(graph, np.arange(len(graph)))

    @classmethod
    def empty(cls, model: Any) -> Circuit:
        return cls.from_edges(model, [])

    @property
    def edges(self) -> list[str]:
        return self.graph.names(self.indices)

    @property
    def nodes(self) -> list[str]:
        """The nodes that an edge leaves or enters, in the model's order."""
        graph, (_, senders, receivers) = self.graph, self.graph.ends(self.indices)
        entered = np.zeros(len(graph.receivers), dtype=bool)
        entered[receivers] = True
        used = np.append(graph.best_before(entered, 0) > 0, entered[-1])
        used[senders] = True
        return list(compress(graph.nodes, used))

    @property
    def kept(self) -> Bool[np.ndarray, "edge"]:
        """For each edge of the graph, whether the circuit has it."""
        kept = np.zeros(len(self.graph), dtype=bool)
        kept[self.indices] = True
        return kept

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self.edges)

    def __or__(self, other: Circuit) -> Circuit:
        """The edges of either, this one's first. Scores of two circuits need not compare, so it has none."""
        own, other = self._beside(other)
        return own._changed(np.append(own.indices, other.indices[~own.kept[other.indices]]), None, other)

    def __and__(self, other: Circuit) -> Circuit:
        own, other = self._beside(other)
        return own._only(other.kept[own.indices], other)

    def __sub__(self, other: Circuit) -> Circuit:
        own, other = self._beside(other)
        return own._only(~other.kept[own.indices], other)

    def without(self, *names: str | Iterable[str]) -> Circuit:
        """Without these edges, the edges into these inputs, and the edges that enter or leave these nodes.

        An input that a head shares with others stays, unless it is named itself.
        """
        graph, (_, senders, receivers) = self.graph, self.graph.ends(self.indices)
        gone = np.zeros(len(self), dtype=bool)
        for name in (name for some in names for name in listed(some, "node")):
            if "->" in str(name):
                gone |= self.indices == graph.indices([name])[0]
            elif name not in graph.senders and ("<" in str(name) or name in graph.receivers):
                gone |= np.isin(receivers, input_numbers(graph, name))
            else:
                (sender,) = node_numbers(graph, name)
                own = [receiver for receiver in graph.inputs_of(sender) if graph.nodes_behind(receiver) == [name]]
                gone |= (senders == sender) | np.isin(receivers, own)
        return self._only(~gone, self)

    def on(self, graph: Graph) -> Circuit:
        """The same circuit on a graph with more positions, such as a task's, if it was written by hand."""
        if not (self._has_named_positions and graph.spans):
            return self
        graph, provenance = replace(self.graph, positions=graph.positions, spans=graph.spans), self.provenance.copy()
        del provenance["positions"]
        return Circuit(graph, graph.indices(placed_on(graph, self.edges)), None, provenance)

    @property
    def _has_named_positions(self) -> bool:
        return self.provenance.get("positions") == AS_NAMED

    def _beside(self, other: Circuit) -> tuple[Circuit, Circuit]:
        """The two on one graph."""
        if not isinstance(other, Circuit):
            raise InputError(f"Cannot combine a circuit with a {type(other).__name__}. Give another circuit.")
        if self._has_named_positions and other._has_named_positions:
            graph = with_named_positions(replace(self.graph, positions=None, spans=()), self.edges + other.edges)[0]
            own, other = (replace(each.on(graph), provenance=each.provenance) for each in (self, other))
        else:
            own, other = self.on(other.graph), other.on(self.graph)
        if own.graph != other.graph:
            raise InputError(
                "The two are on different graphs. Use one architecture, granularity and kind of positions."
            )
        return own, other

    def _only(self, chosen: np.ndarray, other: Circuit) -> Circuit:
        return self._changed(self.indices[chosen], None if self.scores is None else self.scores[chosen], other)

    def _changed(self, indices: np.ndarray, scores: np.ndarray | None, other: Circuit) -> Circuit:
        """It keeps what says how to run it and which pairs it has seen, but is no longer what a method found."""
        provenance = other.provenance | self.provenance
        for key in ("method", "edges_asked", "why_empty", "faithfulness_asked", "searches"):
            provenance.pop(key, None)  # type: ignore[misc]
        if "task" in other.provenance and other.provenance["task"] != provenance["task"]:
            seen = [each.provenance["task"].get("prompts", "") for each in (self, other)]
            provenance["task"] = provenance["task"] | {"prompts": "".join(seen), "splits": []}
        return Circuit(self.graph, indices, scores, provenance)

    def __contains__(self, edge: str) -> bool:
        return bool(self.graph.indices([edge])[0] in self.indices)

    def __eq__(self, other: object) -> bool:
        same_graph = isinstance(other, Circuit) and self.graph == other.graph
        return same_graph and np.array_equal(self.kept, other.kept)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"Circuit({len(self):,} of {len(self.graph):,} edges, {len(self.nodes):,} nodes)"

    def prune(self) -> Circuit:
        """Without the edges that cannot affect the result under the ablation that found the circuit."""
        from_input = self.provenance.get("ablation", "corrupted") == "corrupted"
        live = self.graph.live(self.indices, from_input)
        scores = None if self.scores is None else self.scores[live]
        return replace(self, indices=self.indices[live], scores=scores)

    def top(self, edges: int) -> Circuit:
        """Its first `edges` edges, less those that then cannot affect the result. It warns if none is left."""
        circuit = self.top_or_empty(edges)
        if why := circuit.provenance.get("why_empty"):
            warnings.warn(f"The circuit is empty: {why}.", skip_file_prefixes=(str(Path(__file__).parents[1]),))
        return circuit

    def top_or_empty(self, edges: int) -> Circuit:
        """As `top`, for trying sizes. `provenance["why_empty"]` stands in for the warning."""
        best = slice(whole_number("The number of edges", edges, least=0))
        scores, provenance = None if self.scores is None else self.scores[best], self.provenance.copy()
        provenance.pop("why_empty", None)
        asked = Circuit(self.graph, self.indices[best], scores, provenance | {"edges_asked": int(edges)})
        live = asked.prune()
        return (
            live if live or not asked else replace(live, provenance=live.provenance | {"why_empty": asked._why_dead()})
        )

    def _why_dead(self) -> str:
        if "logits" not in self.nodes:
            fault = "enters the logits"
        else:
            fault = "lies on a whole path from the input to the logits" if "input" in self.nodes else "leaves the input"
        return f"none of the best {len(self):,} edges {fault}. Ask for more, or use `fill`, which goes further down"

    def complement(self) -> Circuit:
        """Every other edge: the model with this circuit knocked out."""
        if self._has_named_positions:
            raise InputError(
                "This circuit knows only the positions that its edges name, so it has no complement. "
                "Make it with the `graph` of a ranking of the task, or take `evaluate(...).circuit`."
            )
        return replace(self, indices=np.flatnonzero(~self.kept), scores=None)

    def to_networkx(self) -> nx.MultiDiGraph:
        """A multigraph over `nodes`, keyed by edge name, with `receiver`, `span` and `score` on each edge.

        An edge into a shared key-value head appears once for each query head that uses it.
        """
        import networkx as nx

        graph = self.graph
        result = nx.MultiDiGraph()
        result.add_nodes_from(self.nodes)
        for rank, (name, span, u, v) in enumerate(zip(self.edges, *graph.ends(self.indices), strict=True)):
            details: dict[str, Any] = {"receiver": graph.receivers[v]}
            if graph.spans:
                details["span"] = graph.spans[span]
            if self.scores is not None:
                details["score"] = float(self.scores[rank])
            for target in graph.nodes_behind(v):
                result.add_edge(graph.senders[u], target, key=name, **details)
        return result

    def to_table(self) -> pa.Table:
        """A row for each edge, best first: its name, its two ends, and any span and score."""
        import pyarrow as pa

        graph, (spans, senders, receivers) = self.graph, self.graph.ends(self.indices)
        columns = {"edge": graph.name_column(self.indices)}
        for name, names, numbers in [
            ("sender", graph.senders, senders),
            ("receiver", graph.receivers, receivers),
            ("span", graph.spans, spans),
        ]:
            columns |= {name: pa.array(names).take(numbers)} if names else {}
        return pa.table(columns | ({} if self.scores is None else {"score": self.scores}))

    def _repr_html_(self) -> str:
        first = replace(
            self, indices=self.indices[:SHOWN_ROWS], scores=None if self.scores is None else self.scores[:SHOWN_ROWS]
        )
        return html_table(repr(self), first.to_table(), len(self))

    def to_dict(self) -> dict[str, Any]:
        scores = None if self.scores is None else self.scores.tolist()
        return {**header("circuit", self.graph, self.provenance), "edges": self.edges, "scores": scores}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Circuit:
        graph, provenance = read_header("circuit", stored)
        edges, scores = stored["edges"], stored["scores"]
        if len(set(edges)) != len(edges) or (scores is not None and len(scores) != len(edges)):
            raise InputError('List each edge once, with one score for each or with "scores": null.')
        return cls(graph, graph.indices(edges), None if scores is None else np.array(scores), provenance)

    def save(self, path: PathLike) -> None:
        """Write the circuit as JSON."""
        write_text(path, json.dumps(self.to_dict(), indent=1, allow_nan=False))

    @classmethod
    def load(cls, path: PathLike) -> Circuit:
        with reading("circuit", path):
            return cls.from_dict(json.loads(as_path(path).read_bytes()))


def _graph_of(model: Any, granularity: str = "qkv") -> Graph:
    if not isinstance(model, Graph) and not isinstance(getattr(model, "graph", None), Graph):
        raise InputError(f"The model is a {type(model).__name__}. Pass it to `load` first.")
    return model if isinstance(model, Graph) else replace(model.graph, granularity=granularity)
