"""Check on a few tokens that the engine's view of a model is the model."""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING, override

import numpy as np
import torch
from torch import Tensor

from .batch import Batch, unscored
from .patch import patch
from .plan import whole_mask
from .record import GivenOutputs, Run, record

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from .layer import Layer
    from .network import Network

NOT_FINITE = "its own logits are not finite"
COUPLED_HEADS = "one head's q, k or v input reaches other heads"
LINKED_LAYERS = "one layer's attention reads another's, past the residual stream"


def fault_of(
    engine: AbstractContextManager[Network], tokens: list[int], passed: Callable[[Network], None] | None = None
) -> str | None:
    """Open the engine and check it. If nothing is wrong, call `passed` before closing it."""
    try:
        with engine as net:
            fault = self_check(net, tokens)
            if fault is None and passed is not None:
                passed(net)
            return fault
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A wrong layout can break the model's own code in any way.
        return f"driving it raised {type(error).__name__}: {str(error).strip()[:200]}"


def self_check(net: Network, tokens: list[int]) -> str | None:
    """What is wrong, or None. `tokens` are eight different ordinary token ids."""
    # Unequal lengths and a shared prefix, so that a model that looks ahead fails too.
    pairs = [(tokens[:5], [tokens[0], *tokens[5:8], tokens[4]]), (tokens[:3], [tokens[0], *tokens[6:8]])]
    batch = Batch([unscored(*pair, list(range(1, len(pair[0])))) for pair in pairs], net.device)
    # Sixteen-bit models round differently from the engine, which adds up in float32.
    tolerance = 2e-3 if net.layers[0].dtype.itemsize > 2 else 0.15
    with torch.no_grad():
        clean_residual, clean_logits = _plain(net, batch, [clean for clean, _ in pairs])
        if not clean_logits.isfinite().all():
            return NOT_FINITE
        ablated = record(net, batch)
        clean = record(net, batch, ablated.prefixes(batch))
        if _error(net.in_trace(lambda: _sum_of_senders(net, clean)), clean_residual) > tolerance:
            return "its heads, MLPs and input do not add up to its residual stream"
        _, corrupted_logits = _plain(net, batch, [corrupted for _, corrupted in pairs])
        for name, weight, expected in [("full", 1.0, clean_logits), ("empty", 0.0, corrupted_logits)]:
            logits = net.logits(patch(net, batch, ablated, whole_mask(net, weight)))
            if _error(logits, expected, torch.finfo(net.layers[0].dtype).eps) > tolerance:
                return f"the {name} circuit does not give its logits"
        return net.in_trace(lambda: _check_norms(net, ablated, tolerance)) or _check_heads(net, batch, ablated)


def _plain(net: Network, batch: Batch, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The untouched model's final residual and logits at the answer rows."""

    def forward() -> list[Tensor]:
        return [net.final_norm.input[0], net.model.output.logits[0]]

    runs = [net.trace(torch.tensor([ids]), forward, unembed=True) for ids in prompts]
    cells = batch.places[: batch.n_answers]
    residual, logits = (torch.stack([runs[pair][part][at] for pair, at in cells]) for part in (0, 1))
    return residual.to(net.device, net.dtype) / net.units[-1], logits.to(net.device, net.dtype)


class _HeadByHead(GivenOutputs):
    """Adds each head by the weights that attribution and patching use, and not by the output projection whole."""

    @override
    def add_heads(self, layer: Layer, stream: Tensor, heads: Tensor) -> Tensor:
        each = layer.sent(layer.summable(heads).transpose(0, 1), list(range(layer.n_heads)))
        return layer.summable(stream) + each.sum(0) + layer.added_by_heads(0 * heads[:1])


def _sum_of_senders(net: Network, run: Run) -> Tensor:
    outputs = [output[: len(run.inputs[-1])] for output in run.outputs()]
    return _HeadByHead(outputs).through(net.layers, outputs[0][:, : net.d_model]).to(net.device)


def _check_norms(net: Network, run: Run, tolerance: float) -> str | None:
    """Attribution differentiates the norm before attention by formula."""
    for layer in net.layers:
        norm, x = layer.attention.norm_before, run.inputs[layer.first_receiver]
        centred = norm.centre(x)
        formula = centred * norm.scale(centred) * layer.summable(norm.gain)
        actual = layer.summable(norm(layer.local(x))) - layer.summable(norm.bias)
        if _error(formula, actual) > tolerance:
            return f"the norm before attention in layer {layer.index} is neither a layer norm nor an RMS norm"
    return None


def _check_heads(net: Network, batch: Batch, run: Run) -> str | None:
    """Changing a layer's inputs must change that layer alone, and one q, k or v its own head or group of heads."""
    n_kv_heads = net.layout["n_kv_heads"]
    group = net.n_heads // n_kv_heads
    generator = torch.Generator().manual_seed(0)
    qkv, other = torch.randn(2, *run.qkv[0].shape, generator=generator).to(run.qkv[0])

    def attend(values: list[Tensor]) -> list[Tensor]:
        def forward() -> list[Tensor]:
            net.take_input()
            inputs = zip(net.layers, values, strict=True)
            return [layer.attend(batch, layer.local(x), batch.n_rows).cpu() for layer, x in inputs]

        return net.trace(batch.clean, forward)

    def moved_heads(values: list[Tensor]) -> list[list[int]]:
        moved = [(new != old).any(dim=(0, 2)) for new, old in zip(attend(values), before, strict=True)]
        return [np.flatnonzero(each.numpy()).tolist() for each in moved]

    count, sources = len(net.layers), net.layout["key_layers"] or range(len(net.layers))
    before = attend([qkv] * count)
    # For any earlier and later layer, one of these rounds changes the first and not the second.
    for bit in range((count - 1).bit_length()):
        kept = [bool(index >> bit & 1) for index in range(count)]
        unmoved = [same and kept[source] for same, source in zip(kept, sources, strict=True)]
        if any(compress(moved_heads([qkv if same else other for same in kept]), unmoved)):
            return LINKED_LAYERS
    if net.layout["attention_inputs"] != "head":
        return None
    owners = {net.n_heads - 1: [net.n_heads - 1], net.n_heads: list(range(group))}
    owners[net.n_heads + n_kv_heads] = list(range(group))
    for number, expected in owners.items():
        changed = qkv.clone()
        changed[:, number] = 3 * other[:, number]  # Another size too, which a norm across heads would pass on.
        if any(heads != expected for heads in moved_heads([changed] * count)):
            return COUPLED_HEADS
    return None


def _error(actual: Tensor, expected: Tensor, rounding: float = 0.0) -> float:
    """The mean relative error of rows, about their means: a large common offset would hide a fault.

    The share `rounding` of each row is forgiven, since such an offset also makes 16-bit logits coarse.
    """
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    difference = actual - expected
    distance = (difference - difference.mean(-1, keepdim=True)).norm(dim=-1) - rounding * expected.norm(dim=-1)
    error = (distance.clamp(min=0) / spread).mean()
    return float(error.nan_to_num(nan=float("inf")))
