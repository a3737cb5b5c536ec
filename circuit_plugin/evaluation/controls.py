"""Circuits to hold a found one against: random ones, and itself on another task or model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph import Circuit, Ranking
from .evaluate import evaluate

if TYPE_CHECKING:
    from ..plugin.model import Model
    from ..tasks.task import Task
    from .result import Result


def random_circuit(like: Circuit, seed: int = 0) -> Circuit:
    """About as many edges, never more, each on a path from the input to the logits."""
    draws = np.random.default_rng(seed).random(len(like.graph))
    connected = Ranking.by_magnitude(like.graph, draws).fill(len(like))
    ablation = like.provenance.get("ablation")
    return Circuit(like.graph, connected.indices, None, {"ablation": ablation} if ablation else {})


def cross_evaluate(cases: Sequence[tuple[Model, Task, Circuit]], **settings: Any) -> list[list[Result]]:
    """Row i has every case's circuit, run on the model and the task of case i."""
    return [[evaluate(model, task, circuit, **settings) for _, _, circuit in cases] for model, task, _ in cases]
