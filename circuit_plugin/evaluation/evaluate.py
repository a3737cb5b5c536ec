"""`evaluate`: run the model with every edge outside a circuit ablated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, overload

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.cut import Cuts, without
from ..engine.patch import patch
from ..engine.plan import circuit_mask
from ..errors import InputError, choose, listing
from ..graph import Circuit
from ..runner.experiment import Experiment, task_list
from ..tasks.example import count_unequal
from ..tasks.metrics import KL, Metric, Target
from ..tasks.tokens import show
from .result import Result

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..engine.record import Run
    from ..graph.liveness import Edges
    from ..plugin.model import Model
    from ..runner.worker import State, Worker
    from ..tasks.task import Task

SHOWN_PAIRS = 5
TOP_TOKENS = 3
LARGEST_PATCHED = 0.75
"""A circuit with a larger share of the graph is run as the model less its other edges."""


class Listed(TypedDict):
    """A circuit as it travels: its edges on the finest graph or, if it `is_cut`, all others."""

    edges: Edges
    n_spans: int
    is_cut: bool
    unreached: np.ndarray | None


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
    kinds = [circuit.graph.positions for circuit in circuits]
    positions = "span[-1]" if "span[-1]" in kinds and "token" not in kinds else _agreed("kind of positions", kinds)
    return Experiment(model, task, positions=positions, granularity=granularity, **settings)


def with_unrelated(experiment: Experiment, results: list[Result], tasks: Task | Sequence[Task] | None) -> list[Result]:
    """The results with their circuits also measured on these other tasks."""
    elsewhere = [measure(experiment.sibling(task), [each.circuit for each in results]) for task in task_list(tasks)]
    return [replace(result, unrelated=tuple(others)) for result, *others in zip(results, *elsewhere, strict=True)]


def measure(experiment: Experiment, circuits: Sequence[Circuit]) -> list[Result]:
    """Evaluate circuits within an experiment that is already open."""
    circuits = [circuit.on(experiment.graph) for circuit in circuits]
    for circuit in circuits:
        experiment.check_edges(circuit.graph)
    is_ragged = count_unequal(experiment.examples) > 0
    listed = [_listed(circuit, is_ragged) for circuit in circuits]
    state = experiment.run("Evaluating", _measure, {"circuits": listed}, sums=["table", "top"], gradients=False)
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


def _listed(circuit: Circuit, is_ragged: bool) -> Listed:
    graph, is_cut = circuit.graph, len(circuit) > LARGEST_PATCHED * len(circuit.graph)
    edges, _ = graph.expand(np.sort(circuit.complement().indices if is_cut else circuit.indices))
    unreached = ~graph.reached(circuit.indices)[:, graph.sender_of] if is_cut and is_ragged else None
    return {"edges": edges, "n_spans": graph.shape[0], "is_cut": is_cut, "unreached": unreached}


def _runner(worker: Worker, circuit: Listed) -> Callable[[Batch, Run], Tensor] | None:
    """What gives the circuit's final residual from a batch and its ablated run. None for the whole model."""
    net, edges, n_spans = worker.net, circuit["edges"], circuit["n_spans"]
    if not circuit["is_cut"]:
        return partial(patch, net, mask=circuit_mask(net, edges, n_spans, worker.real))
    return partial(without, net, cuts=Cuts(net, edges, n_spans, circuit["unreached"])) if len(edges[0]) else None


def disagrees(logits: Tensor, target: Target) -> Tensor:
    """A tie with the model's likeliest token, as is common in 16 bits, is no disagreement."""
    return (target.model_logits.gather(1, logits.argmax(1, keepdim=True))[:, 0] < target.model_logits.amax(1)).float()


def _measure(worker: Worker, state: State, circuits: list[Listed]) -> Iterator[None]:
    """Work that fills a table of each pair's metric, KL and disagreements with the model's likeliest token.

    Its rows are for the model, the empty circuit, then each of these.
    """
    net, runs = worker.net, 2 + len(circuits)
    runners = [_runner(worker, circuit) for circuit in circuits]
    state.setdefault("table", np.zeros((runs, 3, len(worker.examples))))
    state.setdefault("top", np.zeros((runs, SHOWN_PAIRS, TOP_TOKENS), dtype=np.int64))
    shown = {id(example): index for index, example in enumerate(worker.examples[:SHOWN_PAIRS])}

    def work(batch: Batch) -> Float[Tensor, "run value pair"]:
        ablated = worker.ablated(batch)
        model_logits = net.logits(worker.clean_residual(batch, ablated))
        pairs = [pair for pair, example in enumerate(batch.examples) if id(example) in shown]
        rows = [batch.places.index((pair, batch.examples[pair]["positions"][0])) for pair in pairs]
        found: list[Tensor] = []

        def add(logits: Tensor) -> None:
            slots = [shown[id(batch.examples[pair])] for pair in pairs]
            if slots:
                state["top"][len(found), slots] = logits[rows].topk(TOP_TOKENS).indices.cpu().numpy()
            found.append(
                torch.stack(
                    [batch.score(each, logits, model_logits) for each in (worker.metric, KL, Metric(disagrees))]
                )
            )

        add(model_logits)
        add(net.logits(ablated.inputs[-1]))
        for run in runners:
            add(model_logits if run is None else net.logits(run(batch, ablated)))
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
