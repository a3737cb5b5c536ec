"""What nodes write, as the logits read it. All of it travels to servers.

A node's *direct effect* is its share of the whole change in the metric from the ablated run to the clean one, by way
of the logits alone. With c the centred final residual and s the final norm's scale, the norm's output changes by

    s Δc + Δs c_ablated,    where Δs = -(s s_ablated)² / (s + s_ablated) · mean((c + c_ablated) Δc).

That is exact, and linear in Δc, which is the sum of the nodes' Δ. The first term alone is the usual direct logit
attribution. A metric that is not linear in the logits has its gradient averaged along the line between the two outputs.
So direct effects add up to the model's metric less the ablated run's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..engine.batch import Batch
from ..engine.nodes import stream_at
from ..engine.record import record

if TYPE_CHECKING:
    from collections.abc import Iterator

    from jaxtyping import Float, Int

    from ..engine.network import Network
    from ..engine.record import Run
    from ..runner.worker import State, Worker

POINTS = 8
"""Of Gauss-Legendre quadrature."""
TOP_TOKENS = 5
ROWS_AT_ONCE = 512


def direct_effects(worker: Worker, state: State) -> Iterator[None]:
    """Work that adds up each sender's direct effect in "totals", and notes each pair's clean and ablated metric."""
    worker.need_gradients()
    net = worker.net
    state.setdefault("ends", np.zeros((2, len(worker.examples))))

    def work(batch: Batch) -> tuple[Tensor, Tensor]:
        ablated = worker.ablated(batch)
        clean, rows = record(net, batch, ablated.prefixes(batch)), batch.n_answers
        reading, ends = _reading(worker, batch, clean.inputs[-1], ablated.inputs[-1])
        changes = [
            new[:rows].to(net.dtype) - old[:rows].to(new.device, net.dtype)
            for new, old in zip(clean.outputs(), ablated.outputs(), strict=True)
        ]
        effects = [(changes[0][:, : net.d_model].to(reading) * reading).sum(1, keepdim=True)]
        for layer, heads, mlp in zip(net.layers, changes[1::2], changes[2::2], strict=True):
            at_heads = layer.summable(reading) @ layer.writing().flatten(0, 1).T
            effects.append((layer.summable(heads) * at_heads).unflatten(1, (net.n_heads, -1)).sum(2).to(reading))
            effects.append((mlp.to(reading) * reading).sum(1, keepdim=True))
        by_pair = batch.by_pair(torch.cat(effects, 1))
        worker.refuse_non_finite(batch, (by_pair.sum(1) + ends.sum(0)).isfinite())
        return by_pair.sum(0), ends

    for indices, (totals, ends) in worker.batches(state, work):
        state["totals"], state["ends"][:, indices] = state.get("totals", 0) + totals.cpu().numpy(), ends.cpu().numpy()
        yield None


def _reading(worker: Worker, batch: Batch, clean: Tensor, ablated: Tensor) -> tuple[Tensor, Float[Tensor, "2 pair"]]:
    """The direction along which a change to the final residual counts, and the metric at the two ends."""
    net, metric, norm, vocabulary = worker.net, worker.metric, worker.net.last_norm, batch.vocabulary([worker.metric])
    norm.measure()
    new, old = (norm.centre(x.to(norm.gain)) for x in (clean, ablated))
    new_scale, old_scale = norm.scale(new), norm.scale(old)
    end, start = new * new_scale * norm.gain + norm.bias, old * old_scale * norm.gain + norm.bias
    model_logits, gradient = net.unembed(end, vocabulary), torch.zeros_like(end)
    is_linear = metric.narrow and not net.caps_logits
    for point, weight in zip(*np.polynomial.legendre.leggauss(1 if is_linear else POINTS), strict=True):
        with torch.enable_grad():
            between = torch.lerp(start, end, float(point + 1) / 2).requires_grad_()
            values = batch.score(metric, net.unembed(between, vocabulary), model_logits, vocabulary)
            gradient += torch.autograd.grad(values.sum() * (metric.sign * float(weight) / 2), between)[0]
    gradient *= norm.gain
    slope = -new_scale * old_scale / (1 / new_scale + 1 / old_scale) / net.d_model
    reading = new_scale * norm.centre(gradient) + (gradient * old).sum(1, keepdim=True) * slope * (new + old)
    ends = [batch.score(metric, x, model_logits, vocabulary) for x in (model_logits, net.unembed(start, vocabulary))]
    return reading.to(net.device), torch.stack(ends)


def written_tokens(worker: Worker, state: State, senders: list[int]) -> Iterator[None]:
    """Work that notes, for each of these senders and each pair, the tokens that it raises most and lowers most.

    That is of its own output, at the first position that is scored.
    """
    net, norm = worker.net, worker.net.last_norm
    state.setdefault("tokens", np.zeros((2, len(senders), len(worker.examples), TOP_TOKENS), dtype=np.int64))

    def work(batch: Batch) -> Int[Tensor, "2 sender pair token"]:
        run, rows = record(net, batch, worker.ablated(batch).prefixes(batch)), _first_answers(batch)
        norm.measure()
        scale = norm.scale(norm.centre(run.inputs[-1][rows].to(norm.gain)))
        outputs = torch.stack([_output(net, run, sender, rows).to(norm.gain) for sender in senders])
        normed, unmoved = (norm.centre(outputs) * scale * norm.gain).flatten(0, 1), net.unembed(0 * norm.gain[None])
        found = []
        for part in normed.split(ROWS_AT_ONCE):
            logits = net.unembed(part) - unmoved
            found.append(torch.stack([logits.topk(TOP_TOKENS, largest=x).indices for x in (True, False)]))
        return torch.cat(found, 1).unflatten(1, (len(senders), -1))

    for indices, tokens in worker.batches(state, work):
        state["tokens"][:, :, indices] = tokens.cpu().numpy()
        yield None


def lens(worker: Worker, state: State) -> Iterator[None]:
    """Work that reads the residual stream at each layer's start, and at the end, as if it were the final one.

    For each pair it notes the metric and, at the first position that is scored, the best answer's probability and rank
    and the likeliest token.
    """
    net = worker.net
    state.setdefault("table", np.zeros((len(net.layers) + 1, 4, len(worker.examples))))

    def work(batch: Batch) -> Float[Tensor, "layer figure pair"]:
        run, rows = record(net, batch, worker.ablated(batch).prefixes(batch)), _first_answers(batch)
        model_logits, figures = net.logits(run.inputs[-1]), []
        is_answer = torch.zeros(batch.size, model_logits.shape[1], dtype=torch.bool)
        for pair, example in enumerate(batch.examples):
            is_answer[pair, example["answers"][0]] = True
        for layer in range(len(net.layers) + 1):
            logits = net.logits(stream_at(net, run, layer)[: batch.n_answers])
            chances = logits[rows].softmax(-1)
            best = (chances * is_answer.to(net.device)).amax(1)
            rank = 1 + (chances > best[:, None]).sum(1)
            figures.append(
                torch.stack([batch.score(worker.metric, logits, model_logits), best, rank, chances.argmax(1)])
            )
        worker.refuse_non_finite(batch, torch.stack(figures).isfinite().all(0).all(0))
        return torch.stack(figures)

    for indices, figures in worker.batches(state, work):
        state["table"][:, :, indices] = figures.cpu().numpy()
        yield None


def _first_answers(batch: Batch) -> Int[Tensor, "pair"]:
    row_at = {place: row for row, place in enumerate(batch.places[: batch.n_answers])}
    return torch.tensor([row_at[pair, example["positions"][0]] for pair, example in enumerate(batch.examples)])


def _output(net: Network, run: Run, sender: int, rows: Tensor) -> Float[Tensor, "pair d_model"]:
    index, head = divmod(sender - 1, net.n_heads + 1)
    if sender == 0 or head == net.n_heads:
        return run.embedded[rows, : net.d_model] if sender == 0 else run.mlps[index][rows]
    layer = net.layers[index]
    return layer.sent(layer.summable(run.heads[index][rows, head])[None], [head])[0]
