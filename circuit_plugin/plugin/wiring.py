"""The edits of one user's trace: nodes and receivers that were handed out, and a circuit's cut edges.

Here the model runs whole, so that its native modules stay open to the user. Every edit is added, as a
difference, just ahead of the module that consumes it. A receiver reads the residual stream as it really
is, less the change in each sender whose edge is cut.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.layer import Layer
from ..engine.matmul import Frozen
from ..errors import InputError
from ..models.causes import active_dropout
from .background import current_worker, start
from .values import Held, Native

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..graph import Circuit
    from .baseline import Baseline
    from .model import Model


class Wiring:
    """Receivers are grouped in *sites*, each behind one norm: a layer's units, its MLP, or the logits."""

    @classmethod
    def current(cls, model: Model) -> Wiring:
        user = current_worker()
        if user.interleaver is not model.nnsight.interleaver:
            raise InputError("This trace is of another model. Use the model that the node belongs to.")
        # A worker's greenlet lasts exactly as long as the trace.
        if not hasattr(user.worker, "wiring"):
            user.worker.wiring = cls(model, user)
        return user.worker.wiring

    def __init__(self, model: Model, user: Any) -> None:
        if path := active_dropout(model.module):
            raise InputError(
                f"{model.name} is in training mode, and the dropout in {path} would make nodes and circuits random. "
                "Call model.module.eval() first."
            )
        self.model, self.user, self.graph = model, user, model.graph
        self.blocks = list(model.nnsight.get(model.spec["blocks"]))
        self.final_norm = model.nnsight.get(model.spec["final_norm"])
        embeddings = model.module.get_input_embeddings().weight
        width = model.module.config.get_text_config().hidden_size
        self.like = torch.empty(
            width, dtype=model.module.dtype, device="cpu" if embeddings.is_meta else embeddings.device
        )
        self.frozen = Frozen(model.module, None)
        self.layers: dict[int, Layer] = {}
        self.outputs: dict[int, Held] = {}
        self.inputs: dict[int, Held] = {}
        self.sites: set[int] = set()
        self.deltas: list[Tensor] = []
        self.cut_edges: Float[Tensor, "span sender receiver"] | None = None
        self.spans: Tensor | None = None

    def layer(self, index: int) -> Layer:
        if index not in self.layers:
            with torch.no_grad():
                self.layers[index] = Layer(self.blocks[index], self.model.spec, self.like, self.frozen)
        return self.layers[index]

    # Nodes

    # Each access waits at the model's own module again, so that one made too late raises nnsight's error.

    def output(self, sender: int) -> Held | Native:
        if sender == 0:
            return Native(self.blocks[0], "input", self._shaped)
        index, head = divmod(sender - 1, self.graph.n_heads + 1)
        layer = self.layer(index)
        if head < self.graph.n_heads:
            value = self._head_outputs(layer, layer.out.input, [head])[0].to(layer.dtype)
            last, first = layer.out if layer.post is None else layer.post_norm, True
        elif layer.residual_scale == 1:
            return Native(layer.mlp_parts[-1], "output", self._shaped)
        else:
            last, first = layer.mlp_parts[-1], False
            value = self._shaped(last.output) * layer.residual_scale
        if sender not in self.outputs:
            held = self.outputs[sender] = Held(value)
            start(lambda: _add(last, "output", lambda: held.change / layer.residual_scale), self.user, first)
        return self.outputs[sender]

    def _head_outputs(self, layer: Layer, heads: Tensor, chosen: list[int]) -> Float[Tensor, "head prompt pos d"]:
        scaled = layer.rescale(heads.reshape(-1, layer.n_heads, layer.d_head))[:, chosen]
        return (layer.summable(scaled).transpose(0, 1) @ layer.writing(chosen)).unflatten(1, heads.shape[:2])

    def _shaped(self, x: Tensor) -> Tensor:
        """OPT runs its MLP on a flat list of tokens."""
        return x if x.dim() == 3 else x.view(self.user.batch_group[1], -1, x.shape[-1])

    # Receivers

    def input(self, receiver: int) -> Held:
        first, norm, _ = self._site(receiver)
        residual = self._shaped(norm.input)
        if receiver not in self.inputs:
            self.inputs[receiver] = Held(self._without_cut_edges(residual, [receiver])[0])
            self._watch(first)
        return self.inputs[receiver]

    def _site(self, receiver: int) -> tuple[int, Any, Layer | None]:
        """The first receiver of this one's site, the site's norm, and its layer."""
        index, unit = divmod(receiver, self.graph.n_units + 1)
        if index == self.graph.n_layers:
            return receiver, self.final_norm, None
        layer = self.layer(index)
        return (
            (receiver, layer.mlp_norm, layer)
            if unit == layer.n_units
            else (receiver - unit, layer.attention_norm, layer)
        )

    def _watch(self, first: int) -> None:
        if first not in self.sites:
            self.sites.add(first)
            start(lambda: self._rewire(first), self.user, first=False)

    def _rewire(self, first: int) -> None:
        _, norm, layer = self._site(first)
        residual = self._shaped(norm.input)
        attention = layer is not None and first % (layer.n_units + 1) == 0
        receivers = range(first, first + (self.graph.n_units if attention else 1))
        changed = [r for r in receivers if r in self.inputs or self.cut_edges is not None]
        inputs = self._without_cut_edges(residual, changed)
        inputs = torch.stack(
            [x + self.inputs[r].change if r in self.inputs else x for r, x in zip(changed, inputs, strict=True)]
        )
        normed = norm(residual)
        if layer is None or norm is not layer.attention_norm:
            start(lambda: _add(norm, "output", lambda: norm(inputs[0]) - normed), self.user, first=True)
            return
        if not torch.allclose(norm.output, normed, rtol=1e-2, atol=1e-4, equal_nan=True):
            raise InputError(
                f"{norm.path}'s output was edited, but the receivers behind it now each have their own input. "
                "Edit its input, the projections' outputs, or `model.receiver(...).input` instead."
            )
        if not attention:
            start(lambda: _add(layer.mlp_parts[0], "input", lambda: norm(inputs[0]) - normed), self.user, first=True)
            return
        units = [receiver - first for receiver in changed]
        new, old = (layer.project_each(x.flatten(1, 2), units) for x in (inputs, residual.expand_as(inputs)))
        slots = new.new_zeros(len(new), layer.n_units, layer.d_head)
        slots[:, [layer.slots[unit] for unit in units]] = new - old
        for projection, part in zip(layer.projections, slots.flatten(1).split(layer.widths, -1), strict=True):
            start(lambda to=projection, part=part: _add(to, "output", lambda: part), self.user, first=True)  # type: ignore[misc]

    def _without_cut_edges(self, residual: Tensor, receivers: list[int]) -> Float[Tensor, "receiver prompt pos d"]:
        if self.cut_edges is None:
            return residual.expand(len(receivers), *residual.shape)
        weights = self.cut_edges[:, : len(self.deltas), receivers][self.spans]
        removed = torch.einsum("btsr,sbtd->rbtd", weights, torch.stack(self.deltas))
        return (residual - removed.to(residual.device)).to(residual.dtype)

    # Circuits

    def cut(self, edges: Circuit, baseline: Baseline) -> None:
        """Make these edges carry the baseline."""
        if self.cut_edges is not None:
            raise InputError("This trace already has a circuit. Apply one circuit in each trace or invoke.")
        baseline.check(self.model, edges.graph)
        _, given = self.model.nnsight.inputs
        outputs, self.spans = baseline.placed(given, by_span=bool(edges.graph.spans))
        self.cut_edges = torch.from_numpy(edges.graph.expand(edges.kept)).to(outputs[0])
        start(lambda: self._follow_senders(outputs), self.user, first=False)
        for receiver in range(len(self.graph.receivers)):
            self._watch(self._site(receiver)[0])

    def _follow_senders(self, ablated: list[Tensor]) -> None:
        """Note each sender's change from the baseline, after the user's own edits to it."""

        def note(delta: Tensor) -> None:
            held = self.outputs.get(len(self.deltas))
            self.deltas.append(delta if held is None else delta + held.change.to(delta))

        note(self.blocks[0].input - ablated[0])
        if hasattr(self.model.module, "_original_forward"):  # A Trainer's autocast, which the baseline ran without.
            torch.set_autocast_enabled(self.like.device.type, False)
        every_head = list(range(self.graph.n_heads))
        for index, (heads, mlp) in enumerate(zip(ablated[1::2], ablated[2::2], strict=True)):
            layer = self.layer(index)
            old = torch.einsum("bthk,hkd->hbtd", heads.unflatten(-1, (layer.n_heads, -1)), layer.writing())
            for delta in self._head_outputs(layer, layer.out.input, every_head) - old:
                note(delta)
            note(layer.summable(self._shaped(layer.mlp_parts[-1].output)) * layer.residual_scale - mlp)


def _add(envoy: Any, side: str, change: Callable[[], Tensor]) -> None:
    """Wait for a module's input or output, and add to it what `change` then gives."""
    value = getattr(envoy, side)
    setattr(envoy, side, value + change().to(value).view_as(value))
