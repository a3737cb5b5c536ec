"""Rankings and circuits of features. Both list only the nodes that have an effect."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from ...errors import positive, whole_number
from ...files import PathLike, as_path, write_text
from ...graph.display import html_table
from ...graph.provenance import Provenance
from ...graph.storage import check_format, reading, stamp
from ..bases.names import Node

if TYPE_CHECKING:
    import networkx as nx
    import pyarrow as pa


@dataclass(frozen=True)
class Card:
    """What there is to read about a feature."""

    label: str | None = None
    promotes: list[str] = field(default_factory=list)
    """The tokens whose logits its direction raises most, directly."""
    passages: list[dict[str, Any]] = field(default_factory=list)
    """Where it is most active: `before`, `token`, `after` and `activation`."""
    link: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class FeatureRanking(Mapping[str, float]):
    """Maps node names to effects, and iterates from the largest in size to the smallest."""

    effects: dict[str, float]
    provenance: Provenance = field(default_factory=lambda: Provenance())

    def __getitem__(self, node: str) -> float:
        return self.effects[node]

    def __iter__(self) -> Iterator[str]:
        return iter(self.effects)

    def __len__(self) -> int:
        return len(self.effects)

    def __repr__(self) -> str:
        return f"FeatureRanking({len(self):,} nodes with an effect, {self.error_share:.0%} of it in error nodes)"

    @property
    def error_share(self) -> float:
        """The share of all absolute effect that no feature accounts for."""
        errors = sum(abs(effect) for name, effect in self.effects.items() if ".error" in name.partition("@")[0])
        return errors / (sum(map(abs, self.effects.values())) or 1)

    def top(self, nodes: int) -> FeatureCircuit:
        """The `nodes` nodes with the largest absolute effects, error nodes counted."""
        count = whole_number("The number of nodes", nodes, least=0)
        return FeatureCircuit(dict(islice(self.effects.items(), count)), provenance=self.provenance)

    def above(self, threshold: float) -> FeatureCircuit:
        least = positive("threshold", threshold)
        kept = takewhile(lambda item: abs(item[1]) > least, self.effects.items())
        return FeatureCircuit(dict(kept), provenance=self.provenance)

    def save(self, path: PathLike) -> None:
        """Write the ranking as JSON."""
        write_text(path, json.dumps({**stamp("feature-ranking"), **vars(self)}, allow_nan=False))

    @classmethod
    def load(cls, path: PathLike) -> FeatureRanking:
        with reading("ranking of features", path):
            stored = json.loads(as_path(path).read_bytes())
            check_format("feature-ranking", stored)
            return cls(stored["effects"], stored["provenance"])


@dataclass(frozen=True, repr=False)
class FeatureCircuit:
    """Evaluation tests its nodes. Its edges are estimates of how they act on one another, and are not tested."""

    effects: dict[str, float]
    edges: dict[str, float] = field(default_factory=dict)
    """By `sender->receiver`, largest in size first. The last receiver is `logits`."""
    cards: dict[str, Card] = field(default_factory=dict)
    """By a feature's name without its position."""
    provenance: Provenance = field(default_factory=lambda: Provenance())

    @property
    def nodes(self) -> list[str]:
        return list(self.effects)

    @property
    def error_nodes(self) -> list[str]:
        return [name for name in self.effects if Node.parse(name).index is None]

    def __len__(self) -> int:
        return len(self.effects)

    def __repr__(self) -> str:
        return (
            f"FeatureCircuit({len(self):,} nodes, {len(self.error_nodes):,} of them errors, {len(self.edges):,} edges)"
        )

    def to_networkx(self) -> nx.DiGraph:
        """With `effect` on nodes and edges, and `site`, `position` and `label` on the nodes that have them."""
        import networkx as nx

        graph = nx.DiGraph()
        for name, effect in self.effects.items():
            node = Node.parse(name)
            details = {
                "site": node.site,
                "position": node.position,
                "label": self.cards.get(node.anywhere, Card()).label,
            }
            graph.add_node(name, effect=effect, **{key: value for key, value in details.items() if value is not None})
        for name, effect in self.edges.items():
            graph.add_edge(*name.split("->"), effect=effect)
        return graph

    def to_table(self) -> pa.Table:
        """A row for each node."""
        import pyarrow as pa

        labels = [self.cards.get(Node.parse(name).anywhere, Card()).label for name in self.effects]
        return pa.table(
            {"node": self.nodes, "effect": list(self.effects.values()), "label": pa.array(labels, pa.string())}
        )

    def _repr_html_(self) -> str:
        return html_table(repr(self), self.to_table(), len(self))

    def to_dict(self) -> dict[str, Any]:
        return {**stamp("feature-circuit"), **asdict(self)}

    def save(self, path: PathLike) -> None:
        """Write the circuit, with its labels and passages, as JSON."""
        write_text(path, json.dumps(self.to_dict(), indent=1, allow_nan=False))

    @classmethod
    def load(cls, path: PathLike) -> FeatureCircuit:
        with reading("circuit of features", path):
            stored = json.loads(as_path(path).read_bytes())
            check_format("feature-circuit", stored)
            cards = {name: Card(**card) for name, card in stored["cards"].items()}
            effects = {str(Node.parse(name)): effect for name, effect in stored["effects"].items()}
            return cls(effects, stored["edges"], cards, stored["provenance"])
