"""Groups of a graph's features, proposed from its edges alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from .names import parse

MOST_GROUPED, LEAST_ALIKE = 300, 0.5


def proposed_groups(graph: Any) -> dict[str, list[str]]:
    """Features at one position whose outgoing edges have a mean cosine of `LEAST_ALIKE`. The strongest come first."""
    at_position = defaultdict(list)
    for name in graph.strongest(MOST_GROUPED):
        at_position[parse(name).position].append(name)
    # An edge counts by how far it moves its target, as a share, and by how much that target matters.
    sizes = np.maximum(abs(graph.adjacency).sum(axis=1), 1e-10)
    weights, found = np.sqrt(graph.influence + graph.probabilities) / sizes, []
    for names in (names for names in at_position.values() if len(names) > 1):
        outgoing = graph.adjacency[:, [graph.numbers[name] for name in names]].toarray().T * weights
        distances = linkage(outgoing + 1e-30 * ~outgoing.any(1, keepdims=True), "average", metric="cosine")
        clusters = defaultdict(list)
        for name, cluster in zip(names, fcluster(distances.clip(0), 1 - LEAST_ALIKE, "distance"), strict=True):
            clusters[cluster].append(name)
        found += [members for members in clusters.values() if len(members) > 1]
    found.sort(key=lambda members: -sum(graph.influence[graph.numbers[name]] for name in members))
    taken, groups = Counter[str](), {}
    for members in found:
        taken[token := graph.tokens[parse(members[0]).position].strip() or "space"] += 1
        groups[f"{token} {taken[token]}"] = members
    return groups
