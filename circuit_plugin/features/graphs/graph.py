"""An attribution graph: its nodes, its sparse edges, and what is known of them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from scipy import sparse

from ...errors import InputError, choose, share
from ...files import PathLike, as_path, atomic
from ...graph.display import SHOWN_ROWS, Tabular, html_table
from ...graph.names import listed
from ...graph.storage import check_format, reading, stamp
from ...runner.experiment import check_model
from . import influence
from .groups import proposed_groups
from .names import parse

if TYPE_CHECKING:
    import pyarrow as pa

    from ...plugin.model import Model
    from .intervening import Outcome

_ARRAYS = ("activations", "readings", "constants", "probabilities")


class EdgeWeights(Mapping[tuple[str, str], float]):
    """Maps (source, target) to the edge's weight. Between two nodes that no edge joins, that is 0."""

    def __init__(self, graph: AttributionGraph) -> None:
        self.graph = graph

    def __getitem__(self, ends: tuple[str, str]) -> float:
        source, target = (self.graph.numbers.get(name) for name in ends)
        if source is None or target is None:
            for name in ends:
                parse(name)
            return 0.0
        return float(self.graph.adjacency[target, source])

    def __contains__(self, ends: Any) -> bool:
        return self[ends] != 0

    def __iter__(self) -> Iterator[tuple[str, str]]:
        names, edges = self.graph.nodes, self.graph.adjacency.tocoo()
        return ((names[source], names[target]) for source, target in zip(edges.col, edges.row, strict=True))

    def __len__(self) -> int:
        return self.graph.adjacency.nnz


@dataclass(frozen=True, eq=False, repr=False)
class AttributionGraph(Tabular):
    """Made by `attribution_graph`. Each array has an entry for each of the `nodes`."""

    nodes: list[str]
    adjacency: sparse.csr_array
    """[target, source]"""
    activations: np.ndarray
    readings: np.ndarray
    constants: np.ndarray
    """What a node reads beside its edges here: biases, positions, and the nodes that were left out."""
    probabilities: np.ndarray
    """Of the logits, which weigh them. Zero for other nodes."""
    details: dict[str, Any]
    """docs/formats.md describes them."""
    model: Model | None = field(default=None)
    transcoders: Any = None

    def __repr__(self) -> str:
        figures = f"replacement {self.replacement:.2f}, completeness {self.completeness:.2f}"
        tested = "" if self.predicted is None else f", predicts ablations with r = {self.predicted:.2f}"
        return f"AttributionGraph({len(self.nodes):,} nodes, {len(self.edges):,} edges; {figures}{tested})"

    @property
    def edges(self) -> EdgeWeights:
        return EdgeWeights(self)

    @property
    def tokens(self) -> list[str]:
        return self.details["tokens"]

    @property
    def replacement(self) -> float:
        """Of the influence on the logits that starts at inputs or errors, the inputs' share. Both scores are of the
        graph before any pruning."""
        return self.details["replacement"]

    @property
    def completeness(self) -> float:
        """The share of nodes' incoming edges that are not from errors, weighted by the nodes' influence."""
        return self.details["completeness"]

    @property
    def predicted(self) -> float | None:
        """The correlation of what its edges predict for ablating each top node with what the model really does."""
        tests = np.array([[each["predicted"], each["real"]] for each in self.details["tests"]])
        return float(np.corrcoef(tests.T)[0, 1]) if len(tests) > 2 and tests.std(0).all() else None

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.nodes)}

    @cached_property
    def kinds(self) -> np.ndarray:
        return np.array([parse(name).kind for name in self.nodes])

    @cached_property
    def influence(self) -> np.ndarray:
        return influence.along_paths(influence.normalised(self.adjacency), self.probabilities)

    @cached_property
    def effects(self) -> np.ndarray:
        """What each node adds to the first logit along all paths, if every feature follows its reading linearly."""
        is_feature, first = self.kinds == "feature", np.arange(len(self.nodes)) == np.argmax(self.kinds == "logit")
        per_unit = np.divide(1, self.activations, out=first.astype(float), where=is_feature)
        return influence.along_paths(sparse.csr_array(sparse.diags_array(per_unit) @ self.adjacency), first)

    def strongest(self, count: int) -> list[str]:
        """The features with the most influence."""
        order = np.argsort(-self.influence, kind="stable")
        return [self.nodes[node] for node in order[self.kinds[order] == "feature"][:count]]

    def prune(self, nodes: float = 0.8, edges: float = 0.98) -> AttributionGraph:
        """The nodes that have this share of the influence, and among them the edges that have this share."""
        shares = share("nodes", nodes), share("edges", edges)
        kept, adjacency = influence.pruned(self.adjacency, self.probabilities, self.kinds, *shares)
        arrays = {name: getattr(self, name)[kept] for name in _ARRAYS}
        arrays["constants"] = arrays["readings"] - adjacency.sum(axis=1)
        details = self.details | {"pruned": {"nodes": nodes, "edges": edges}}
        return replace(self, nodes=[self.nodes[node] for node in kept], adjacency=adjacency, details=details, **arrays)

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """Yours, if you gave any. Otherwise, features at one position whose outgoing edges are alike."""
        return (
            self.details["groups"]
            if "groups" in self.details
            else proposed_groups(self if "pruned" in self.details else self.prune())
        )

    def with_groups(self, groups: Mapping[str, Iterable[str]] | PathLike) -> AttributionGraph:
        """From a mapping of names to nodes, or from the groups.json that the page saves."""
        if not isinstance(groups, Mapping):
            with reading("groups.json", groups):
                groups = dict(json.loads(as_path(groups).read_bytes()).items())
        checked = {
            str(name): [choose("node", x, self.numbers) for x in listed(members, "node")] if members else []
            for name, members in groups.items()
        }
        return replace(self, details=self.details | {"groups": checked})

    def describe(self, texts: Any = None, *, nodes: int = 300) -> AttributionGraph:
        """With the tokens that its strongest features promote and, from your own `texts`, passages where they fire."""
        from .describing import cards

        return replace(self, details=self.details | {"cards": cards(self, self.strongest(nodes), texts)})

    def intervene(
        self,
        ablate: str | Iterable[str] = (),
        *,
        scale: Mapping[str, float] | None = None,
        set_to: Mapping[str, float] | None = None,
        freeze: str | None = "attention",
        generate: int = 0,
    ) -> Outcome:
        """Run the real model with some features changed. Names are nodes or groups.

        A name without a position, such as m3.n120, stands for every position, also those that are generated.

        Args:
            freeze: "attention" keeps the prompt's patterns, as the graph does. "all" also keeps norms' scales and the
                MLPs, so that nodes move by exactly their edges. None keeps nothing.
            generate: Also write this many of the likeliest tokens, one by one.
        """
        from .intervening import intervene

        if not all(isinstance(each, Mapping | None) for each in (scale, set_to)):
            raise InputError('scale and set_to map names to numbers, as in scale={"m3.n120@4": 2}.')
        changes = [(name, 0.0, 0.0) for name in listed(ablate, "node")] if ablate else []
        changes += [(name, factor, 0.0) for name, factor in (scale or {}).items()]
        changes += [(name, 0.0, value) for name, value in (set_to or {}).items()]
        return intervene(self, changes, freeze, generate)

    def label(self, name: str) -> str:
        """An input's or a logit's token. Nothing for other nodes."""
        node = parse(name)
        return self.tokens[node.position or 0] if node.kind == "input" else self.details["logits"].get(name, "")

    def to_table(self) -> pa.Table:
        """A row for each node, the most influential first."""
        import pyarrow as pa

        columns = {"node": self.nodes, "token": [*map(self.label, self.nodes)], "activation": self.activations}
        table = pa.table(columns | {"influence": self.influence, "effect": self.effects})
        return table.take(np.argsort(-(self.influence + self.probabilities), kind="stable"))

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.to_table(), len(self.nodes), SHOWN_ROWS)

    def save(self, path: PathLike) -> None:
        """As one safetensors file."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        arrays |= {name: getattr(self.adjacency, name) for name in ("data", "indices", "indptr")}
        described = json.dumps(
            {**stamp("attribution-graph"), "nodes": self.nodes, "details": self.details}, allow_nan=False
        )
        with atomic(path) as scratch:
            save_file(
                {name: np.ascontiguousarray(x) for name, x in arrays.items()}, scratch, {"circuit_plugin": described}
            )

    @classmethod
    def load(cls, path: PathLike, model: Model | None = None, transcoders: Any = None) -> AttributionGraph:
        """To intervene or describe, give its `model`, and its `transcoders` unless they are where they were."""
        with reading("graph", path):
            try:
                with safe_open(as_path(path), "np") as file:
                    stored = json.loads((file.metadata() or {})["circuit_plugin"])
                    check_format("attribution-graph", stored)
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise ValueError(error) from error
            parts = tuple(arrays.pop(name) for name in ("data", "indices", "indptr"))
            adjacency = sparse.csr_array(parts, shape=(len(stored["nodes"]),) * 2)
            adjacency.check_format()
            if sparse.triu(adjacency).nnz:
                raise ValueError("its edges do not all lead to later nodes")
        if model is not None:
            check_model(model)
            if model.identity()["weights"] != stored["details"]["model"]["weights"]:
                raise InputError(f"{path} is a graph of other weights than those of {model.name}. Give its own model.")
        source = stored["details"]["transcoders"] if transcoders is None else transcoders
        return cls(stored["nodes"], adjacency, details=stored["details"], model=model, transcoders=source, **arrays)
