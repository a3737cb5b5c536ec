"""`evaluate`: run the model with every edge outside a circuit ablated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.patch import patch
from ..engine.plan import Plan
from ..errors import InputError, choose, listing
from ..graph import Circuit
from ..plugin.budget import token_bytes
from ..plugin.experiment import Experiment, task_list
from ..tasks.metrics import KL
from ..tasks.tokens import show
from .result import Result

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..plugin.model import Model
    from ..tasks.task import Task

SHOWN_PAIRS = 3
TOP_TOKENS = 3


@overload
def evaluate(model: Model, task: Task, circuits: Circuit, **settings: Any) -> Result: ...
@overload
def evaluate(model: Model, task: Task, circuits: Sequence[Circuit], **settings: Any) -> list[Result]: ...
def evaluate(model: Model, task: Task, circuits: Circuit | Sequence[Circuit], **settings: Any) -> Result | list[Result]:
    """Measure one circuit, or each of a list. A list shares the clean and the ablated runs.

    Settings:
        metric: Overrides the task's.
        ablation: Overrides the task's. If the task names none, it is the one that found the circuits.
        unrelated: Other tasks to measure the circuits on as well, for `result.unrelated`.
        batch_size, memory, activations: As for `discover`.
    """
    for name in settings:
        choose("option", name, ["metric", "ablation", "unrelated", "batch_size", "memory", "activations"])
    unrelated = task_list(settings.pop("unrelated", None))
    many = list(circuits) if isinstance(circuits, Sequence) and not isinstance(circuits, str) else [circuits]
    for circuit in many:
        if not isinstance(circuit, Circuit):
            raise InputError(
                f"Cannot evaluate a {type(circuit).__name__}. Give a circuit, such as ranking.top(300), "
                "Circuit.load(path) or Circuit.from_edges(model, names)."
            )
    if settings.get("ablation") is None and getattr(task, "ablation", None) is None:
        settings["ablation"] = _agreed("ablation", [circuit.provenance.get("ablation") for circuit in many])
    positions = _agreed("kind of positions", [circuit.graph.positions for circuit in many])
    with Experiment(model, task, positions=positions, **settings) as experiment:
        others = [experiment.sibling(other) for other in unrelated]
        results = measure(experiment, many)
        if others:
            elsewhere = zip(*(measure(other, many) for other in others), strict=True)
            results = [replace(result, unrelated=each) for result, each in zip(results, elsewhere, strict=True)]
    return results[0] if isinstance(circuits, Circuit) else results


def measure(experiment: Experiment, circuits: Sequence[Circuit]) -> list[Result]:
    """Evaluate circuits within an experiment that is already open."""
    net, metric = experiment.net, experiment.metric
    real = experiment.ablation == "corrupted"
    for circuit in circuits:
        experiment.check_edges(circuit.graph)
    plans = [Plan(net, circuit.graph.expand(circuit.kept), real) for circuit in circuits]
    samples, top = experiment.examples[:SHOWN_PAIRS], dict[tuple[int, int], list[str]]()

    def work(batch: Batch) -> Float[Tensor, "run value pair"]:
        ablated = experiment.ablated(batch)
        model_logits = net.logits(experiment.clean_residual(batch, ablated))

        shown = [(pair, each["row"]) for pair, each in enumerate(batch.examples) if any(each is x for x in samples)]
        first_rows = [int((batch.pair == pair).nonzero()[0]) for pair, _ in shown]

        def values(logits: Tensor, run: int) -> Tensor:
            for (_, row), best in zip(shown, logits[first_rows].topk(TOP_TOKENS).indices.tolist(), strict=True):
                top[row, run] = show(experiment.model.tokenizer, best)
            return torch.stack([batch.score(each, logits, model_logits) for each in (metric, KL)])

        runs = [values(model_logits, 0), values(net.logits(ablated.inputs[-1]), 1)]
        for circuit, plan in zip(circuits, plans, strict=True):
            logits = model_logits
            if len(circuit) < len(circuit.graph):
                mask = torch.from_numpy(circuit.graph.expand(circuit.kept)).to(net.device, net.dtype)
                logits = net.logits(patch(net, batch, ablated, plan, mask))
            runs.append(values(logits, len(runs)))
        stacked = torch.stack(runs)
        experiment.refuse_non_finite(batch, stacked.isfinite().all(0).all(0))
        return stacked

    table = np.empty((2 + len(circuits), 2, len(experiment.examples)))
    per_token = token_bytes(experiment.graph, experiment.config, gradients=False)
    with torch.no_grad():
        for indices, values in experiment.batches("Evaluating", work, per_token):
            table[:, :, indices] = values.cpu().numpy()
    provenance, results = experiment.provenance(), []
    for run, circuit in enumerate(circuits, 2):
        predictions = [
            {
                "row": each["row"],
                "prompt": experiment.model.tokenizer.decode(each["clean"][: each["positions"][0] + 1]),
                **{name: top[each["row"], index] for name, index in [("model", 0), ("circuit", run), ("empty", 1)]},
            }
            for each in samples
        ]
        arrays = table[run, 0], table[run, 1], table[0, 0], table[1, 0], table[1, 1]
        results.append(Result(circuit, metric.name, *arrays, predictions, provenance))
    return results


def _agreed(what: str, values: list[str | None]) -> str | None:
    named = sorted({value for value in values if value})
    if len(named) > 1:
        raise InputError(f"The circuits differ in {what} ({listing(named)}). Evaluate them separately.")
    return named[0] if named else None
