"""How much each node of a graph bears on its logits, and pruning by that, as circuit-tracer defines them.

With N the absolute edges, each target's scaled to sum to 1, and w the logits' probabilities, influence is
w (N + N² + …). A *cut* keeps the largest values, down to the one at which their share of the total is reached.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

BUCKET_BITS = 16


def normalised(adjacency: sparse.csr_array) -> sparse.csr_array:
    sizes = sparse.csr_array((np.abs(adjacency.data), adjacency.indices, adjacency.indptr), shape=adjacency.shape)
    sizes.data /= np.repeat(np.maximum(sizes.sum(axis=1), 1e-10), np.diff(sizes.indptr))
    return sizes


def along_paths(adjacency: sparse.csr_array, weights: np.ndarray) -> np.ndarray:
    """w (A + A² + …), which ends, as the graph has no circles."""
    total, step = np.zeros(len(weights)), weights.astype(np.float32)
    while (step := step @ adjacency).any():
        total += step
    return total


def cut(values: np.ndarray, share: float) -> float:
    """The smallest value that a cut keeps. Floats that are not negative order as their bits do, so only those near
    the cut are sorted."""
    values = values.astype(np.float32, copy=False)
    if share >= 1 or not values.any():
        return 0.0
    buckets = values.view(np.int32) >> BUCKET_BITS
    reached = np.bincount(buckets, values)[::-1].cumsum()
    last = int(np.searchsorted(reached, wanted := share * reached[-1]))
    near = np.sort(values[buckets == len(reached) - 1 - last])[::-1]
    sums = near.cumsum(dtype=np.float64) + (reached[last - 1] if last else 0)
    return float(near[min(int(np.searchsorted(sums, wanted)), len(near) - 1)])


def scores(adjacency: sparse.csr_array, weights: np.ndarray, kinds: np.ndarray) -> tuple[float, float]:
    """Replacement and completeness."""
    shares, is_error = normalised(adjacency), kinds == "error"
    influence = along_paths(shares, weights)
    from_inputs, importance = influence[kinds == "input"].sum(), influence + weights
    replacement = from_inputs / max(from_inputs + influence[is_error].sum(), 1e-30)
    return float(replacement), float((1 - shares @ is_error.astype(np.float32)) @ importance / importance.sum())


def pruned(
    adjacency: sparse.csr_array, weights: np.ndarray, kinds: np.ndarray, nodes: float, edges: float
) -> tuple[np.ndarray, sparse.csr_array]:
    """The numbers of the nodes that are left, and the edges among them."""
    influence = along_paths(normalised(adjacency), weights).astype(np.float32)
    kept = np.flatnonzero((influence >= cut(influence, nodes)) | np.isin(kinds, ("input", "logit")))
    adjacency, weights, kinds = adjacency[kept][:, kept], weights[kept], kinds[kept]
    shares = normalised(adjacency)
    importance = (along_paths(shares, weights) + weights).astype(np.float32)
    sizes = shares.data * np.repeat(importance, np.diff(shares.indptr))
    adjacency.data[sizes < cut(sizes, edges)] = 0
    adjacency.eliminate_zeros()
    present, alive = abs(adjacency).sign(), np.ones(len(kept), dtype=np.float32)
    while True:
        is_idle = (np.isin(kinds, ("feature", "error")) & (alive @ present == 0)) | (
            (kinds == "feature") & (present @ alive == 0)
        )
        if not alive[is_idle].any():
            return kept[alive > 0], adjacency[alive > 0][:, alive > 0]
        alive[is_idle] = 0
