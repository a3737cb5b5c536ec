"""How alike two circuits or rankings are. No model is run.

Different edges can do the same computation, so a low overlap alone does not show that a behaviour has changed.
"""

from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..graph import Circuit, Ranking

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclass(frozen=True)
class Comparison:
    overlap: float
    """Shared edges, as a share of the edges that either circuit has."""
    weighted_overlap: float | None
    """The same, with each edge weighted by its share of its circuit's scores. None without scores."""
    node_overlap: float
    rank_correlation: float | None
    """Spearman's: of rankings, over the edges of either circuit; of circuits with scores, over the shared ones."""
    gained: list[str]
    """The edges that only the second has, in its order."""
    lost: list[str]

    def __repr__(self) -> str:
        names = ("overlap", "weighted_overlap", "node_overlap", "rank_correlation")
        figures = [f"{name}={value:.3f}" for name in names if (value := getattr(self, name)) is not None]
        return f"Comparison({', '.join(figures)}, {len(self.gained):,} gained, {len(self.lost):,} lost)"


def compare(first: Circuit | Ranking, second: Circuit | Ranking, edges: int | None = None) -> Comparison:
    """Compare two circuits on one graph. A ranking stands for its best `edges` edges, or else its own circuit."""
    for each in (first, second):
        if not isinstance(each, Circuit | Ranking):
            raise InputError(f"Cannot compare a {type(each).__name__}. Give circuits or rankings.")
    if first.graph != second.graph:
        raise InputError("The two are on different graphs. Use one architecture, granularity and kind of positions.")
    a, b = (each.chosen(edges) if isinstance(each, Ranking) else each for each in (first, second))
    scored = a.scores is not None and b.scores is not None
    if isinstance(first, Ranking) and isinstance(second, Ranking):
        correlation = _spearman(first.order, second.order, np.union1d(a.indices, b.indices))
    else:
        correlation = _spearman(a.indices, b.indices, np.intersect1d(a.indices, b.indices)) if scored else None
    return Comparison(
        jaccard(set(a.indices.tolist()), set(b.indices.tolist())),
        _weighted(*(_shares(each, np.union1d(a.indices, b.indices)) for each in (a, b))) if scored else None,
        jaccard(set(a.nodes), set(b.nodes)),
        correlation,
        a.graph.names(b.indices[~a.kept[b.indices]]),
        a.graph.names(a.indices[~b.kept[a.indices]]),
    )


def jaccard(first: Set[Hashable], second: Set[Hashable]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0


def _shares(circuit: Circuit, edges: np.ndarray) -> Float[np.ndarray, "edge"]:
    shares = np.zeros(len(edges))
    shares[np.searchsorted(edges, circuit.indices)] = circuit.scores
    return shares / (np.abs(shares).sum() or 1)


def _weighted(first: Float[np.ndarray, "edge"], second: Float[np.ndarray, "edge"]) -> float:
    """Σ min / Σ max. An edge whose score changes sign counts as two different edges."""
    common = np.minimum(np.abs(first), np.abs(second))[first * second > 0].sum()
    either = np.abs(first).sum() + np.abs(second).sum() - common
    return min(1.0, float(common / either)) if either else 1.0


def _spearman(first: np.ndarray, second: np.ndarray, edges: np.ndarray) -> float | None:
    """The correlation of the places that `edges` take among themselves in two orders."""
    places = [np.argsort(order[np.isin(order, edges, kind="table")]) for order in (first, second)]
    return float(np.corrcoef(places[0], places[1])[0, 1]) if len(edges) > 1 else None
