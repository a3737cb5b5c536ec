"""The smallest circuit of a ranking that reaches a faithfulness."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, share
from .evaluate import evaluate

if TYPE_CHECKING:
    from ..graph import Circuit, Ranking
    from ..graph.provenance import Provenance
    from ..plugin.model import Model
    from ..tasks.task import Task

SIZES_PER_ROUND = 4
PRECISION = 1.05


def smallest_circuit(model: Model, validation: Task, ranking: Ranking, faithfulness: float, **settings: Any) -> Circuit:
    """Try sizes that double until one reaches `faithfulness` on these pairs, then narrow it down to 5%.

    Use pairs that neither found the ranking nor will be used to report on the circuit.
    """
    share("faithfulness", faithfulness)
    failed, reached, value = 0, None, None
    while reached is None or reached > max(failed + 1, failed * PRECISION):
        if reached is None:
            sizes = np.minimum(max(1, 2 * failed) * 2 ** np.arange(SIZES_PER_ROUND), len(ranking))
        else:
            sizes = np.linspace(failed, reached, SIZES_PER_ROUND + 1)[1:-1].round().clip(failed + 1, reached - 1)
        tried = np.unique(sizes).astype(int).tolist()
        results = evaluate(model, validation, [ranking.top_or_empty(size) for size in tried], **settings)
        for size, result in zip(tried, results, strict=True):
            if result.faithfulness is None:
                raise InputError(f"The model lacks the behaviour on {validation.name}. Choose a size in edges instead.")
            if result.faithfulness >= faithfulness or size == len(ranking):
                reached, value = size, result.faithfulness
                break
            failed = size
    circuit = ranking.top(reached)
    chosen: Provenance = {
        "faithfulness_asked": faithfulness,
        "validation_faithfulness": value,
        "validation_pairs": result.pairs,
    }
    return replace(circuit, provenance={**circuit.provenance, **chosen})
