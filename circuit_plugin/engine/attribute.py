"""Estimate every edge's effect as Δ · gradient, with no per-head forward pass.

Δ is the sender's clean output less its ablated one, and the gradient is the metric's at the receiver's
input, before the norm. Positive means that the edge helps the metric.

Autograd gives gradients g at the q, k and v vectors. With x̂ the normalised residual, s the norm's scale
and W a unit's weights times the norm's gain, the gradient at that unit's own input is

    centre(s g W) - s (g · W x̂) x̂ / d_model

and W x̂ is the q, k or v vector less a constant. So the steps of an integral add up in the small space
of g, and the costly products with W and Δ are taken once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .matmul import linear
from .record import Run, record

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from ..tasks.metrics import Metric
    from .batch import Batch
    from .network import Network

CPU_CHUNK_BYTES = 12 * 2**20
"""On a CPU, rows are contracted in chunks whose gradients for one layer stay in cache."""


class Gradients:
    """The metric's gradients at every receiver, added up over the steps of a path."""

    def __init__(self, net: Network, batch: Batch) -> None:
        self.net, self.rows = net, batch.n_live
        self.units: list[Float[Tensor, "row unit d_head"] | int] = [0] * len(net.layers)
        self.others: list[Float[Tensor, "row d_model"] | int] = [0] * (len(net.layers) + 1)
        """Of each MLP, then of the logits."""
        self.amounts: list[list[Float[Tensor, "row unit"]]] = [[] for _ in net.layers]
        self.directions: list[list[Float[Tensor, "row d_model"]]] = [[] for _ in net.layers]

    def add(self, run: Run, value: Tensor) -> None:
        """Add the gradients of `value`, which was computed from `run`."""
        net, rows = self.net, self.rows
        others = [*run.inputs[net.n_units :: net.n_units + 1], run.inputs[-1]]
        found = torch.autograd.grad(value, [*run.qkv, *others])
        with torch.no_grad():
            for index, gradient in enumerate(found[len(net.layers) :]):
                self.others[index] += _padded(gradient, rows)
            for index, layer in enumerate(net.layers):
                centred = layer.norm.centre(run.inputs[net.first_receiver(index)][:rows])
                scale = layer.norm.scale(centred)
                gradient = layer.summable(found[index][:rows]) * scale[..., None]
                varying = layer.summable(run.qkv[index][:rows]) - layer.constant_part()
                self.units[index] += gradient
                self.amounts[index].append(torch.linalg.vecdot(gradient, varying) * (scale / -net.d_model))
                self.directions[index].append(centred)


def attribute(
    net: Network,
    batch: Batch,
    ablated: Run | None,
    metric: Metric,
    path: list[float],
    groups: Int[Tensor, "row"],
    n_groups: int,
) -> tuple[Float[Tensor, "group sender receiver"], Tensor]:
    """Scores summed over the batch for each group of live rows, and whether each pair's were finite.

    Gradients are averaged over `path`: points on the line from the ablated input (0) to the clean one (1).
    Without an `ablated` run, the corrupted prompts are run here.
    """
    gradients = Gradients(net, batch)
    vocabulary = batch.vocabulary([metric])
    # The corrupted run is also the path's start, unless a backward pass over its prefixes costs more.
    shared = ablated is None and 0 in path and batch.n_rows < 2 * batch.n_live
    with torch.set_grad_enabled(shared):
        ablated = ablated or record(net, batch, embedded=_leaf)
    fixed = _detached(ablated)
    with torch.set_grad_enabled(1 in path):
        clean = record(net, batch, fixed, embedded=_leaf)
    with torch.no_grad():
        model_logits = net.logits(clean.inputs[-1], vocabulary)

    for point in path:
        with torch.enable_grad():
            if point == 1:
                run = clean
            elif point == 0 and shared:
                run = ablated
            else:
                start = _leaf(torch.lerp(fixed.embedded[: batch.n_live], clean.embedded, point))
                run = record(net, batch, fixed, embedded=lambda _, start=start: start)  # type: ignore[misc]
            values = batch.score(metric, net.logits(run.inputs[-1], vocabulary), model_logits, vocabulary)
            gradients.add(run, values.sum() * (metric.sign / len(path)))
        del run

    with torch.no_grad():
        scores = _contract(net, gradients, clean, fixed, groups, n_groups)
        checks = [clean.inputs[-1], fixed.inputs[-1], *gradients.units, *gradients.others]
        finite = sum(batch.by_pair(check.flatten(1).sum(1)) for check in checks) + values  # type: ignore[union-attr]
    return scores, torch.isfinite(finite)


def _contract(
    net: Network, gradients: Gradients, clean: Run, ablated: Run, groups: Tensor, n_groups: int
) -> Float[Tensor, "group sender receiver"]:
    rows, n_units, d_model = gradients.rows, net.n_units, net.d_model
    most = max(16, CPU_CHUNK_BYTES // (4 * n_units * d_model)) if net.device.type == "cpu" else rows
    order = groups.argsort(stable=True)
    chunks, start = [], 0
    space = net.buffer("deltas", rows * net.n_senders * d_model)
    for group, size in enumerate(groups.bincount(minlength=n_groups).tolist()):
        for piece in torch.arange(size).tensor_split(-(-size // most)) if size else ():
            stop = start + len(piece)
            deltas = space[start * net.n_senders * d_model : stop * net.n_senders * d_model]
            chunks.append((group, slice(start, stop), deltas.view(net.n_senders, -1, d_model)))
            start = stop

    def difference(new: Tensor, old: Tensor) -> Tensor:
        new, old = (x[:rows].to(net.device, net.dtype) for x in (new, old))
        return _padded(new - old[: len(new)], rows)[order]

    scores = torch.zeros(n_groups, net.n_senders, net.n_receivers, dtype=net.dtype, device=net.device)
    embedded = difference(clean.embedded, ablated.embedded)
    for _, chunk, deltas in chunks:
        deltas[0] = embedded[chunk]
    for index, layer in enumerate(net.layers):
        first, receiver = net.first_sender(index), net.first_receiver(index)
        seen = first + net.n_heads
        heads = difference(clean.heads[index], ablated.heads[index]).transpose(0, 1)
        mlp = difference(clean.mlps[index], ablated.mlps[index])
        writing = layer.writing()
        reading = layer.norm.centre(layer.summable(layer.reading(list(range(n_units))) * layer.norm.gain))
        units = gradients.units[index][order].transpose(0, 1)  # type: ignore[index]
        amounts = torch.stack(gradients.amounts[index], -1)[order]
        directions = torch.stack(gradients.directions[index], 1)[order]
        at_mlp = gradients.others[index][order]  # type: ignore[index]
        for group, chunk, deltas in chunks:
            torch.bmm(heads[:, chunk], writing, out=deltas[first:seen])
            deltas[seen] = mlp[chunk]
            at_inputs = net.buffer("gradients", n_units + 1, deltas.shape[1], d_model)
            torch.bmm(units[:, chunk], reading, out=at_inputs[:-1])
            at_inputs[:-1].transpose(0, 1).baddbmm_(amounts[chunk], directions[chunk])
            at_inputs[-1] = at_mlp[chunk]
            products = linear(deltas[:seen].flatten(1), at_inputs.flatten(1))
            scores[group, :seen, receiver : receiver + n_units + 1] += products
    at_logits = gradients.others[-1][order]  # type: ignore[index]
    for group, chunk, deltas in chunks:
        scores[group, :, -1] += deltas.flatten(1) @ at_logits[chunk].flatten()
    return scores * torch.as_tensor(net.spec["valid"], device=net.device)


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(torch.is_grad_enabled())


def _detached(run: Run) -> Run:
    """The parts of a run that later runs read, cut off from its gradients."""
    copy = Run(run.embedded.detach(), run.real)
    copy.heads, copy.mlps, copy.qkv = ([x.detach() for x in part] for part in (run.heads, run.mlps, run.qkv))
    copy.inputs = [run.inputs[-1].detach()]
    return copy


def _padded(x: Tensor, rows: int) -> Tensor:
    """The first `rows` rows, with zeros for those that were not computed."""
    return x[:rows] if len(x) >= rows else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])
