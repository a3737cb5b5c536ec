"""`evaluate`: run the model with every edge outside a circuit ablated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
from ..runner.experiment import Experiment, task_list
from ..runner.memory import token_bytes
from ..tasks.metrics import KL, Metric, Target
from ..tasks.tokens import show
from .result import Result

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..plugin.model import Model
    from ..runner.worker import State, Worker
    from ..tasks.task import Task

SHOWN_PAIRS = 5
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
        batch_size, memory, activations, resume: As for `discover`.
    """
    unrelated = settings.pop("unrelated", None)
    many = list(circuits) if isinstance(circuits, Sequence) and not isinstance(circuits, str) else [circuits]
    with experiment_for(model, task, many, settings) as experiment:
        results = with_unrelated(experiment, measure(experiment, many), unrelated)
    return results[0] if isinstance(circuits, Circuit) else results


def experiment_for(
    model: Model, task: Task, circuits: list[Any], settings: dict[str, Any], granularity: str = "qkv"
) -> Experiment:
    """With the positions of these circuits and, unless the task or the settings name one, their ablation."""
    for name in settings:
        choose("option", name, ["metric", "ablation", "unrelated", "batch_size", "memory", "activations", "resume"])
    for circuit in circuits:
        if not isinstance(circuit, Circuit):
            raise InputError(
                f"Cannot evaluate a {type(circuit).__name__}. Give a circuit, such as ranking.top(300), "
                "Circuit.load(path) or Circuit.from_edges(model, names)."
            )
    if settings.get("ablation") is None and getattr(task, "ablation", None) is None:
        settings = {**settings, "ablation": _agreed("ablation", [x.provenance.get("ablation") for x in circuits])}
    positions = _agreed("kind of positions", [circuit.graph.positions for circuit in circuits])
    return Experiment(model, task, positions=positions, granularity=granularity, **settings)


def with_unrelated(experiment: Experiment, results: list[Result], tasks: Task | Sequence[Task] | None) -> list[Result]:
    """The results with their circuits also measured on these other tasks."""
    elsewhere = [measure(experiment.sibling(task), [each.circuit for each in results]) for task in task_list(tasks)]
    return [replace(result, unrelated=tuple(others)) for result, *others in zip(results, *elsewhere, strict=True)]


def measure(experiment: Experiment, circuits: Sequence[Circuit]) -> list[Result]:
    """Evaluate circuits within an experiment that is already open."""
    for circuit in circuits:
        experiment.check_edges(circuit.graph)
    tables = [circuit.graph.expand(circuit.kept) if len(circuit) < len(circuit.graph) else None for circuit in circuits]
    per_token = token_bytes(experiment.graph, experiment.config, gradients=False)
    state = experiment.run("Evaluating", _measure, {"circuits": tables}, per_token=per_token)
    table, top, tokenizer = state["table"], state["top"].tolist(), experiment.model.tokenizer
    provenance, results, rows = experiment.provenance(), [], [example["row"] for example in experiment.examples]
    for run, circuit in enumerate(circuits, 2):
        predictions = [
            {
                "row": each["row"],
                "prompt": tokenizer.decode(each["clean"][: each["positions"][0] + 1]),
                **{
                    name: show(tokenizer, top[index][pair])
                    for name, index in [("model", 0), ("circuit", run), ("empty", 1)]
                },
            }
            for pair, each in enumerate(experiment.examples[:SHOWN_PAIRS])
        ]
        arrays = table[run, 0], table[run, 1], table[0, 0], table[1, 0], table[1, 1], table[run, 2] == 0
        results.append(Result(circuit, experiment.metric.name, *arrays, predictions, provenance, rows))
    return results


def disagrees(logits: Tensor, target: Target) -> Tensor:
    """A tie with the model's likeliest token, as is common in 16 bits, is no disagreement."""
    return (target.model_logits.gather(1, logits.argmax(1, keepdim=True))[:, 0] < target.model_logits.amax(1)).float()


def _measure(worker: Worker, state: State, circuits: list[np.ndarray | None]) -> Iterator[None]:
    """Work that fills a table of each pair's metric, KL and disagreements with the model's likeliest token.

    Its rows are for the model, the empty circuit, then each of these. A circuit is its table of the finest graph's
    edges, or None if it has them all.
    """
    net, runs = worker.net, 2 + len(circuits)
    plans = [None if kept is None else Plan(net, kept, worker.real) for kept in circuits]
    state.setdefault("table", np.zeros((runs, 3, len(worker.examples))))
    state.setdefault("top", np.zeros((runs, SHOWN_PAIRS, TOP_TOKENS), dtype=np.int64))
    shown = {id(example): index for index, example in enumerate(worker.examples[:SHOWN_PAIRS])}

    def work(batch: Batch) -> Float[Tensor, "run value pair"]:
        ablated = worker.ablated(batch)
        model_logits = net.logits(worker.clean_residual(batch, ablated))
        pairs = [pair for pair, example in enumerate(batch.examples) if id(example) in shown]
        rows = [int((batch.pair == pair).nonzero()[0]) for pair in pairs]
        found: list[Tensor] = []

        def add(logits: Tensor) -> None:
            slots = [shown[id(batch.examples[pair])] for pair in pairs]
            state["top"][len(found), slots] = logits[rows].topk(TOP_TOKENS).indices.cpu().numpy()
            found.append(
                torch.stack(
                    [batch.score(each, logits, model_logits) for each in (worker.metric, KL, Metric(disagrees))]
                )
            )

        add(model_logits)
        add(net.logits(ablated.inputs[-1]))
        for kept, plan in zip(circuits, plans, strict=True):
            if kept is None or plan is None:
                add(model_logits)
            else:
                add(net.logits(patch(net, batch, ablated, plan, torch.from_numpy(kept).to(net.device, net.dtype))))
        values = torch.stack(found)
        worker.refuse_non_finite(batch, values.isfinite().all(0).all(0))
        return values

    for indices, values in worker.batches(state, work):
        state["table"][:, :, indices] = values.cpu().numpy()
        yield None


def _agreed(what: str, values: list[str | None]) -> str | None:
    named = sorted({value for value in values if value})
    if len(named) > 1:
        raise InputError(f"The circuits differ in {what} ({listing(named)}). Evaluate them separately.")
    return named[0] if named else None
