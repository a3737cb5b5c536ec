"""The effect of whole nodes on the metric: patched exactly, or estimated. All of it travels to servers.

A *target* is a sender's number or, counting on from the last of those, the residual stream at a layer's start.
Effects are signed as attributions are: positive helps the metric.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.attribute import attribute
from ..engine.batch import Batch
from ..engine.cut import Cuts, without
from ..engine.nodes import Tapped, swap_node, swap_stream
from ..engine.record import record
from ..methods.attribution import midpoints

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from jaxtyping import Float

    from ..engine.record import Run
    from ..graph.liveness import Edges
    from ..runner.experiment import Experiment
    from ..runner.worker import State, Worker
    from ..tasks.example import Example


def patched_effects(
    experiment: Experiment, targets: list[int], n_spans: int = 1, reverse: bool = False
) -> Float[np.ndarray, "target span"]:
    """How far the metric falls when each target alone is ablated, on each of the examples' spans.

    With `reverse`, the examples' two prompts have changed places, and it is how far the metric rises.
    """
    arguments = {"targets": targets, "n_spans": n_spans, "reverse": reverse}
    total = len(targets) * len(experiment.examples)
    state = experiment.run("Patching", _patch, arguments, total=total, sums=["totals"], gradients=False)
    return state["totals"] / len(experiment.examples)


def estimated_effects(experiment: Experiment, n_spans: int, reverse: bool) -> Float[np.ndarray, "target span"]:
    """The same for every target, as Δ · gradient."""
    arguments = {"n_spans": n_spans, "reverse": reverse, "removed": []}
    return experiment.run("Estimating", _estimate, arguments, sums=["totals"])["totals"] / len(experiment.examples)


def effects_and_sizes(experiment: Experiment, removed: list[int]) -> Float[np.ndarray, "2 sender"]:
    """In the model with the `removed` senders ablated: the estimates, and the mean size of each pair's own."""
    arguments = {"n_spans": 1, "reverse": False, "removed": removed}
    state = experiment.run("Estimating", _estimate, arguments, sums=["totals", "sizes"])
    return np.stack([state["totals"][:, 0], state["sizes"]])[:, : len(experiment.graph.senders)] / len(
        experiment.examples
    )


def edge_flows(
    experiment: Experiment, n_spans: int
) -> tuple[Float[np.ndarray, "edge"], Float[np.ndarray, "sender span"]]:
    """Each edge's attribution along the path from the ablated input, and their sum for each sender at each span."""
    arguments = {"n_spans": n_spans, "path": midpoints(experiment, 2)}
    state = experiment.run("Attributing", _flows, arguments, sums=["edges", "senders"])
    return state["edges"] / len(experiment.examples), state["senders"].T / len(experiment.examples)


def path_effects(experiment: Experiment, paths: list[Edges]) -> Float[np.ndarray, "path"]:
    """How far the metric falls when each of these sets of edges is ablated."""
    state = experiment.run("Patching paths", _cut, {"paths": paths}, sums=["totals"], gradients=False)
    return state["totals"] / len(experiment.examples)


def _falls(worker: Worker, batch: Batch, own: Run, other: Run, reverse: bool) -> Callable[[Tensor], Tensor]:
    """What takes a final residual to the effect, summed over the batch."""
    net, metric, vocabulary = worker.net, worker.metric, batch.vocabulary([worker.metric])
    model_logits = net.logits((other if reverse else own).inputs[-1], vocabulary)

    def values(residual: Tensor) -> Tensor:
        return batch.score(metric, net.logits(residual, vocabulary), model_logits, vocabulary)

    before = values(own.inputs[-1])
    worker.refuse_non_finite(batch, (before + values(other.inputs[-1])).isfinite())
    return lambda residual: (before - values(residual)).sum() * (-metric.sign if reverse else metric.sign)


def _runs(worker: Worker, batch: Batch) -> tuple[Run, Run]:
    ablated = worker.ablated(batch)
    return record(worker.net, batch, ablated.prefixes(batch)), ablated


def _patch(worker: Worker, state: State, targets: list[int], n_spans: int, reverse: bool) -> Iterator[None]:
    net = worker.net
    state.setdefault("totals", np.zeros((len(targets), n_spans)))

    def work(some: list[int], examples: list[Example]) -> Float[Tensor, "target span"]:
        batch = worker.batch(examples)
        own, other = _runs(worker, batch)
        fall, spans = _falls(worker, batch, own, other, reverse), np.array(batch.spans)
        totals = torch.zeros(len(some), n_spans, dtype=net.dtype, device=net.device)
        for place, target in enumerate(some):
            swap = swap_node if target < net.n_senders else swap_stream
            number = target if target < net.n_senders else target - net.n_senders
            for span in np.unique(spans).tolist():
                totals[place, span] = fall(swap(net, batch, own, other, number, spans == span))
            worker.advance(len(examples))
        return totals

    at_once = max(1, worker.stretch // n_spans) if worker.stretch else len(targets)
    for part, totals in worker.stretches(state, len(targets), at_once, lambda part: partial(work, targets[part])):
        state["totals"][part] += totals.cpu().numpy()
        yield None


def _estimate(worker: Worker, state: State, n_spans: int, reverse: bool, removed: list[int]) -> Iterator[None]:
    worker.need_gradients()
    net, metric = worker.net, worker.metric

    def work(batch: Batch) -> tuple[Float[Tensor, "span target"], Float[Tensor, "target"]]:
        ablated, vocabulary = worker.ablated(batch), batch.vocabulary([metric])
        walk = Tapped(net, batch, ablated, removed)
        with torch.enable_grad():
            logits = net.logits(walk.run(), vocabulary)
            target = logits.detach()
            if reverse or (removed and not metric.narrow):
                with torch.no_grad():
                    target = net.logits(
                        ablated.inputs[-1] if reverse else worker.clean_residual(batch, ablated), vocabulary
                    )
            values = batch.score(metric, logits, target, vocabulary)
            (by_row,) = torch.autograd.grad(values.sum() * (-metric.sign if reverse else metric.sign), walk.taps)
        worker.refuse_non_finite(batch, (batch.by_pair(by_row.sum(1)) + values).isfinite())
        return by_row.new_zeros(n_spans, by_row.shape[1]).index_add(0, batch.span_numbers, by_row), batch.by_pair(
            by_row
        ).abs().sum(0)

    for _, (totals, sizes) in worker.batches(state, work):
        state["totals"] = state.get("totals", 0) + totals.T.cpu().numpy()
        state["sizes"] = state.get("sizes", 0) + sizes.cpu().numpy()
        yield None


def _flows(worker: Worker, state: State, n_spans: int, path: list[float]) -> Iterator[None]:
    worker.need_gradients()
    net = worker.net

    def work(batch: Batch) -> np.ndarray:
        scores, finite = attribute(
            net, batch, worker.stored(batch), worker.metric, path, np.array(batch.spans), n_spans
        )
        worker.refuse_non_finite(batch, finite)
        return scores.cpu().numpy()

    for _, scores in worker.batches(state, work):
        state["edges"] = state.get("edges", 0) + scores.sum(0)
        state["senders"] = state.get("senders", 0) + net.graph.sent(scores)
        yield None


def _cut(worker: Worker, state: State, paths: list[Edges]) -> Iterator[None]:
    net = worker.net
    cuts = [Cuts(net, edges, 1, None) for edges in paths]

    def work(batch: Batch) -> Float[Tensor, "path"]:
        own, ablated = _runs(worker, batch)
        fall = _falls(worker, batch, own, ablated, reverse=False)
        return torch.stack([fall(without(net, batch, ablated, each)) for each in cuts])

    for _, totals in worker.batches(state, work):
        state["totals"] = state.get("totals", 0) + totals.cpu().numpy()
        yield None
