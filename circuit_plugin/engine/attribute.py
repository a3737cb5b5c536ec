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

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .matmul import batched, linear
from .record import Run, rebuild, record

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

    from ..tasks.metrics import Metric
    from .batch import Batch
    from .network import Network

CPU_CHUNK_BYTES = 10 * 2**20
"""On a CPU, rows are contracted in chunks whose gradients for one layer stay in cache."""


class Gradients:
    """The metric's gradients at every receiver, added up over the steps of a path."""

    def __init__(self, net: Network, batch: Batch, steps: int) -> None:
        self.net, self.rows, self.step = net, batch.n_live, 0
        n_layers, shape = len(net.layers), (batch.n_live, net.d_model)
        self.units = net.buffer("units", n_layers, self.rows, net.n_units, net.layers[0].d_head).zero_()
        self.others = net.buffer("others", n_layers + 1, *shape).zero_()
        """Of each MLP, then of the logits."""
        self.amounts = net.buffer("amounts", self.rows, n_layers, steps, net.n_units)
        self.directions = net.buffer("directions", self.rows, n_layers, steps, net.d_model)

    def add(self, run: Run, value: Tensor) -> None:
        """Add the gradients of `value`, which was computed from `run`."""
        net = self.net
        others = [*run.inputs[net.n_units :: net.n_units + 1], run.inputs[-1]]
        found = torch.autograd.grad(value, [*run.qkv, *others])
        with torch.no_grad():
            for total, gradient in zip(self.others, found[len(net.layers) :], strict=True):
                total[: len(gradient)] += gradient[: self.rows]
            for index, layer in enumerate(net.layers):
                centred = layer.norm.centre(run.inputs[net.first_receiver(index)][: self.rows])
                scale = layer.norm.scale(centred)
                gradient = layer.summable(found[index][: self.rows]) * scale[..., None]
                varying = layer.summable(run.qkv[index][: self.rows]) - layer.constant_part()
                self.units[index] += gradient
                self.amounts[:, index, self.step] = torch.linalg.vecdot(gradient, varying) * (scale / -net.d_model)
                self.directions[:, index, self.step] = centred
        self.step += 1


def attribute(
    net: Network,
    batch: Batch,
    stored: list[Tensor] | None,
    metric: Metric,
    path: list[float],
    groups: Int[Tensor, "row"],
    n_groups: int,
) -> tuple[Float[Tensor, "group sender receiver"], Bool[Tensor, "pair"]]:
    """Scores summed over the batch for each group of live rows, and whether each pair's were finite.

    Gradients are averaged over `path`: points on the line from the ablated input (0) to the clean one (1).
    Without the senders' `stored` ablated outputs, the corrupted prompts are run here. That list is used up.
    """
    gradients = Gradients(net, batch, len(path))
    vocabulary = batch.vocabulary([metric])
    runs: dict[float, Run] = {}
    if stored is None:
        # The corrupted run is also the path's start, unless a backward pass over its prefixes costs more.
        shared = 0 in path and batch.n_rows < 2 * batch.n_live
        with torch.set_grad_enabled(shared):
            runs[0] = record(net, batch, embedded=_leaf)
        prefixes, changes = runs[0].prefixes(batch), [output.detach() for output in runs[0].outputs()]
        if not shared:
            del runs[0]
    else:
        prefixes, changes = rebuild(net, batch, [output[batch.n_live :] for output in stored], False).qkv, stored
    start = changes[0][: batch.n_live].to(net.device, net.dtype)

    with torch.set_grad_enabled(1 in path):
        runs[1.0] = record(net, batch, prefixes, embedded=_leaf)
    with torch.no_grad():
        model_logits = net.logits(runs[1].inputs[-1], vocabulary)
        for index, output in enumerate(runs[1].outputs()):
            changes[index] = _difference(net, output, changes[index], batch.n_live)
    if 1 not in path:
        del runs[1]

    for point in path:
        with torch.enable_grad():
            if point not in runs:
                between = _leaf(start + point * changes[0])
                runs[point] = record(net, batch, prefixes, embedded=lambda _, x=between: x)  # type: ignore[misc]
            values = batch.score(metric, net.logits(runs[point].inputs[-1], vocabulary), model_logits, vocabulary)
            gradients.add(runs.pop(point), values.sum() * (metric.sign / len(path)))

    with torch.no_grad():
        scores = _contract(net, gradients, changes, groups, n_groups)
        by_row = gradients.units.sum((0, 2, 3)) + gradients.others.sum((0, 2)) + sum(x.sum(1) for x in changes)
        return scores, torch.isfinite(batch.by_pair(by_row) + values)


def _contract(
    net: Network, gradients: Gradients, changes: list[Tensor], groups: Tensor, n_groups: int
) -> Float[Tensor, "group sender receiver"]:
    """`changes` are the senders' differences, as `Run.outputs` lists them."""
    n_layers, n_units, d_model = len(net.layers), net.n_units, net.d_model
    # Only factors and each chunk's product are rounded to this type. The sums inside and over products are wide.
    dtype = torch.bfloat16 if net.cpu_bfloat16 else net.dtype
    most = max(16, CPU_CHUNK_BYTES // (4 * n_units * d_model)) if net.device.type == "cpu" else gradients.rows
    scores = torch.zeros(n_groups, net.n_senders, net.n_receivers, dtype=net.dtype, device=net.device)
    members = groups.argsort(stable=True).split(groups.bincount(minlength=n_groups).tolist())
    for total, group in zip(scores, members, strict=True):
        # Chunks of about equal size, and an odd one, which `batched` is fastest on.
        by_layer = total[:, :-1].unflatten(1, (n_layers, n_units + 1))
        for rows in group.split(math.ceil(len(group) / math.ceil(len(group) / most)) | 1) if len(group) else ():
            deltas = net.buffer("deltas", net.n_senders, len(rows), d_model, dtype=dtype)
            deltas[0] = changes[0][rows]
            for index, layer in enumerate(net.layers):
                first = net.first_sender(index)
                at_units = batched(gradients.units[index, rows].to(dtype).transpose(0, 1), layer.folded(dtype))
                by_layer[:first, index, :-1] += linear(deltas[:first].flatten(1), at_units.flatten(1))
                heads = changes[1 + 2 * index][rows].to(dtype).unflatten(1, (net.n_heads, -1)).transpose(0, 1)
                batched(heads, layer.writing(dtype=dtype), deltas[first : first + net.n_heads])
                deltas[first + net.n_heads] = changes[2 + 2 * index][rows]
            at_others = linear(deltas.flatten(1), gradients.others[:, rows].flatten(1).to(dtype))
            by_layer[:, :, -1] += at_others[:, :-1]
            total[:, -1] += at_others[:, -1]
            # In bfloat16 the product would make this copy itself, ten times more slowly.
            by_row = deltas.transpose(0, 1).contiguous() if net.cpu_bfloat16 else deltas.transpose(0, 1)
            along = by_row @ gradients.directions[rows].flatten(1, 2).to(dtype).mT
            along = along.to(net.dtype).unflatten(-1, (n_layers, -1))
            by_layer[:, :, :-1] += torch.einsum("tslk,tlku->slu", along, gradients.amounts[rows])
    return scores * torch.as_tensor(net.spec["valid"], device=net.device)


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(torch.is_grad_enabled())


def _difference(net: Network, new: Tensor, old: Tensor, rows: int) -> Tensor:
    """`new - old` on the first `rows` rows, with zeros for those that were not computed."""
    difference = new.to(net.device, net.dtype) - old[: len(new)].to(net.device, net.dtype)
    return difference if len(new) == rows else torch.nn.functional.pad(difference, (0, 0, 0, rows - len(new)))
