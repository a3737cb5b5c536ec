"""The edits of one user's trace: nodes and receivers that were handed out, and a circuit's cut edges.

Here the model runs whole, so that its native modules stay open to the user. Every edit is added, as a
difference, just ahead of the module that consumes it. A receiver reads the residual stream as it really
is, less the change in each sender whose edge is cut.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, override

import numpy as np
import torch
from torch import Tensor

from ..engine.coarse import CoarseLayer
from ..engine.cpu import FrozenProducts
from ..engine.gemma4 import Gemma4Layer, own_embeddings, stream_units
from ..engine.layer import Layer, Sublayer
from ..engine.layer_kinds import layer_class
from ..engine.nnsight_internals import current_mediator, run_beside
from ..engine.norm import Norm
from ..engine.record import GivenOutputs
from ..engine.thrift import Thrift
from ..errors import InputError
from ..models.causes import active_dropout, has_trainers_autocast
from .values import Held, Native

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..graph import Circuit
    from ..runner.model import RunnableModel
    from .baseline import AblatedRun


class Wiring:
    """Receivers are rewired in *groups* that read the stream at one module: a layer's q, k and v, its MLP, or the
    logits. A group goes by the number of its first receiver."""

    @classmethod
    def current(cls, model: RunnableModel) -> Wiring:
        if (user := current_mediator()) is None:
            raise InputError("Nodes, receivers and circuits work only inside `with model.trace(...):`.")
        if user.interleaver is not model.nnsight.interleaver:
            raise InputError("This trace is of another model. Use the model that the node belongs to.")
        # A mediator's greenlet lasts exactly as long as the trace.
        if not hasattr(user.worker, "wiring"):
            user.worker.wiring = cls(model, user)
        return user.worker.wiring

    def __init__(self, model: RunnableModel, user: Any) -> None:
        if path := active_dropout(model.module):
            raise InputError(
                f"{model.name} is in training mode, and the dropout in {path} would make nodes and circuits random. "
                "Call model.module.eval() first."
            )
        self.model, self.user, self.graph = model, user, model.graph
        self.blocks = list(model.nnsight.get(model.layout["blocks"]))
        embeddings = model.module.get_input_embeddings().weight
        width = model.module.config.get_text_config().hidden_size
        device = "cpu" if embeddings.is_meta else embeddings.device
        self.like = torch.empty(width, dtype=model.module.dtype, device=device)
        self.final_norm = Norm(model.nnsight.get(model.layout["final_norm"]), self.like)
        self.products = FrozenProducts(model.module, None)
        self.layers: dict[int, Layer] = {}
        self.outputs: dict[int, Held] = {}
        self.inputs: dict[int, Held] = {}
        self.watched: set[int] = set()
        self.deltas: list[Tensor] = []
        self.cut_edges: Float[Tensor, "span sender receiver"] | None = None
        self.spans: Tensor | None = None
        self.units = stream_units(self.blocks, model.layout)
        """`deltas` are in the engine's units, and all else in the model's own."""
        self.input_change = self.like

    def layer(self, index: int) -> Layer:
        if index not in self.layers:
            layout = self.model.layout
            with torch.no_grad():
                kind = layer_class(layout)
                self.layers[index] = kind(self.blocks[index], index, layout, self.like, self.products, Thrift())
        return self.layers[index]

    def shaped(self, x: Tensor) -> Tensor:
        """OPT runs its MLP on a flat list of tokens."""
        return x if x.dim() == 3 else x.view(self.user.batch_group[1], -1, x.shape[-1])

    def _add_later(self, envoy: Any, side: str, change: Callable[[], Tensor], first: bool = True) -> None:
        """When the model reaches a module's input or output, add to it what `change` then gives."""

        def add() -> None:
            value = getattr(envoy, side)
            changed = _first(value) + change().to(_first(value)).view_as(_first(value))
            setattr(envoy, side, (changed, *value[1:]) if isinstance(value, tuple) else changed)

        run_beside(self.user, add, first)

    # Nodes. Each access waits at the model's own module again, so that one made too late raises nnsight's error.

    def output(self, sender: int) -> Held | Native:
        if sender == 0:
            if getattr(self.model.module.config.get_text_config(), "hidden_size_per_layer_input", 0):
                raise InputError(
                    f"The input of {self.model.name} is also an embedding for each layer, so it is no one tensor. "
                    "Use the model's own modules, or knock out the input's edges."
                )
            return Native(self.blocks[0], "input", self.shaped)
        index, head = divmod(sender - 1, self.graph.n_heads + 1)
        layer, is_head = self.layer(index), head < self.graph.n_heads
        sublayer = layer.attention if is_head else layer.mlp
        last = _last_module(layer, sublayer)
        if is_head:
            value = _head_outputs(layer, [head])[0].to(layer.dtype)
        elif sublayer.multiplier == 1 and not (layer.mlp_returns_more or layer.parallel or layer.own_width):
            # Not in a parallel block, which may go on to add attention's output to this very tensor.
            return Native(last, "output", self.shaped)
        else:
            value = self.mlp_output(layer) * sublayer.multiplier
        if sender not in self.outputs:
            held = self.outputs[sender] = Held(value)
            self._add_later(last, "output", lambda: held.change / sublayer.multiplier, first=is_head)
        return self.outputs[sender]

    def mlp_output(self, layer: Layer) -> Tensor:
        """Wait for it. It is yet to be multiplied."""
        first = layer.mlp.norm_after.envoy.output if layer.own_width else None  # type: ignore[union-attr]
        last = self.shaped(_first(_last_module(layer, layer.mlp).output))
        return last if first is None else first + last

    # Receivers

    def input(self, receiver: int) -> Held:
        residual = self._residual(receiver)
        if receiver not in self.inputs:
            self.inputs[receiver] = Held(self._without_cut_edges(residual, [receiver])[0])
            self._watch(receiver)
        return self.inputs[receiver]

    def _group(self, receiver: int) -> tuple[range, Layer | None]:
        """The receivers that read the stream with this one, and their layer. The logits have none."""
        index, number = divmod(receiver, self.graph.n_qkv + 1)
        if index == self.graph.n_layers:
            return range(receiver, receiver + 1), None
        first, count = (receiver, 1) if number == self.graph.n_qkv else (receiver - number, self.graph.n_qkv)
        return range(first, first + count), self.layer(index)

    def _residual(self, receiver: int) -> Tensor:
        """Wait for the model to reach this receiver."""
        group, layer = self._group(receiver)
        if layer is None:
            return self.model.nnsight.get(self.model.layout["final_norm"]).input
        return self.shaped((layer.attention if group[0] == layer.first_receiver else layer.mlp).entry.input)

    def _watch(self, receiver: int) -> None:
        first = self._group(receiver)[0][0]
        if first not in self.watched:
            self.watched.add(first)
            run_beside(self.user, lambda: self._rewire(first), first=False)

    def _rewire(self, first: int) -> None:
        (group, layer), residual = self._group(first), self._residual(first)
        changed = [receiver for receiver in group if receiver in self.inputs or self.cut_edges is not None]
        uncut = zip(changed, self._without_cut_edges(residual, changed), strict=True)
        inputs = torch.stack([x + self.inputs[r].change if r in self.inputs else x for r, x in uncut])
        if layer is None:
            self._rewire_behind(self.final_norm, self.final_norm.envoy, "output", inputs[0], residual)
        elif first == layer.first_receiver:
            self._rewire_qkv(layer, [receiver - first for receiver in changed], inputs, residual)
        elif isinstance(layer, Gemma4Layer):
            self._rewire_whole_mlp(layer, inputs[0], residual)
        elif not layer.mlp.norm_before.is_present:
            layer.mlp.entry.input = inputs[0].view_as(layer.mlp.entry.input)
        elif layer.mlp_shares_norm:
            _refuse_edited_norm(layer.mlp.norm_before, residual)
            self._rewire_behind(layer.mlp.norm_before, layer.mlp.modules[0], "input", inputs[0], residual)
        else:
            self._rewire_behind(layer.mlp.norm_before, layer.mlp.entry, "output", inputs[0], residual)

    def _rewire_behind(self, norm: Norm, envoy: Any, side: str, new: Tensor, residual: Tensor) -> None:
        normed = norm(residual)
        self._add_later(envoy, side, lambda: norm(new) - normed)

    def _rewire_whole_mlp(self, layer: Gemma4Layer, new: Tensor, old: Tensor) -> None:
        """Several of its modules read the stream."""
        block = layer.block
        self._rewire_behind(layer.mlp.norm_before, layer.mlp.entry, "output", new, old)
        readers = [block.router, block.pre_feedforward_layernorm_2] if layer.has_experts else []
        for module in readers + ([block.per_layer_input_gate] if layer.own_width else []):
            self._add_later(module, "input", lambda: new - old)
        if layer.own_width and self.cut_edges is not None:
            share = self.cut_edges[:, 0, layer.first_receiver + layer.n_qkv][self.spans][..., None]
            change = (-share * layer.own_part(self.input_change)).to(old)
            run_beside(self.user, lambda: self._change_embedding(block, change), first=False)

    def _change_embedding(self, block: Any, change: Tensor) -> None:
        gate = block.act_fn.output
        block.per_layer_projection.input = block.per_layer_projection.input + gate * change

    def _rewire_qkv(self, layer: Layer, numbers: list[int], inputs: Tensor, residual: Tensor) -> None:
        norm = layer.attention.norm_before
        if not layer.attention.modules:
            self._rewire_behind(norm, norm.envoy, "output", inputs[0], residual)
            return
        _refuse_edited_norm(norm, residual)
        if isinstance(layer, CoarseLayer):
            for number, x in zip(numbers, inputs, strict=True):
                projection = layer.attention.modules[number]
                change = projection(norm(x)) - projection(norm(residual))
                self._add_later(projection, "output", lambda change=change: change)  # type: ignore[misc]
            return
        new, old = (layer.project_each(x.flatten(1, 2), numbers) for x in (inputs, residual.expand_as(inputs)))
        slots = new.new_zeros(len(new), layer.n_qkv, layer.d_head)
        slots[:, [layer.slots[number] for number in numbers]] = new - old
        for projection, part in zip(layer.attention.modules, slots.flatten(1).split(layer.widths, -1), strict=True):
            self._add_later(projection, "output", lambda part=part: part)  # type: ignore[misc]

    def _without_cut_edges(self, residual: Tensor, receivers: list[int]) -> Float[Tensor, "receiver prompt pos d"]:
        if self.cut_edges is None:
            return residual.expand(len(receivers), *residual.shape)
        weights = self.cut_edges[:, : len(self.deltas), receivers][self.spans]
        removed = torch.einsum("btsr,sbtd->rbtd", weights, torch.stack(self.deltas))
        removed = removed * self.units[receivers[0] // (self.graph.n_qkv + 1)]
        return (residual - removed.to(residual.device)).to(residual.dtype)

    # Circuits

    def cut(self, edges: Circuit, baseline: AblatedRun) -> None:
        """Make these edges carry the baseline."""
        if self.cut_edges is not None:
            raise InputError("This trace already has a circuit. Apply one circuit in each trace or invoke.")
        baseline.check(self.model, edges.graph)
        _, self.given = self.model.nnsight.inputs
        outputs, self.spans = baseline.placed(self.given, by_span=bool(edges.graph.spans))
        graph = edges.graph
        cut = np.zeros((graph.shape[0], *self.graph.shape[1:]), dtype=bool)
        cut[graph.expand(edges.indices)[0]] = True
        if baseline.is_ragged:  # As in the engine, a node that the input does not reach sends its ablated output.
            cut[~graph.reached(edges.complement().indices)[:, graph.sender_of]] = True
            cut &= np.arange(cut.shape[1])[:, None] < self.graph.n_read
        self.cut_edges = torch.from_numpy(cut).to(outputs[0])
        run_beside(self.user, lambda: _FollowingSenders(self, outputs).run(), first=False)
        for receiver in range(len(self.graph.receivers)):
            self._watch(receiver)


class _FollowingSenders(GivenOutputs):
    """Notes each sender's change from its ablated output as the model computes it, after the user's own edits."""

    def __init__(self, wiring: Wiring, ablated: list[Tensor]) -> None:
        self.wiring, self.outputs = wiring, ablated

    def run(self) -> None:
        wiring = self.wiring
        if self.outputs[0].shape[-1] > len(wiring.like):
            decoder = wiring.model.nnsight.get(wiring.model.layout["blocks"].rpartition(".")[0])
            ids = wiring.given.get("input_ids")
            own = own_embeddings(decoder, ids, embedded := wiring.blocks[0].input)
            wiring.input_change = torch.cat([embedded, own], -1) - self.outputs[0]
        self._note(wiring.blocks[0].input - self.outputs[0][..., : len(wiring.like)] * wiring.units[0], 0)
        if has_trainers_autocast(wiring.model.module):  # The ablated outputs were recorded without it.
            torch.set_autocast_enabled(wiring.like.device.type, False)
        self.through(map(wiring.layer, range(wiring.graph.n_layers)), None)

    @override
    def add_heads(self, layer: Layer, stream: None, heads: Tensor) -> None:
        ablated = torch.einsum("bthk,hkd->hbtd", layer.summable(heads), layer.writing())
        for delta in _head_outputs(layer, list(range(layer.n_heads))) - ablated:
            self._note(delta, layer.index)

    @override
    def add_mlp(self, layer: Layer, stream: None, mlp: Tensor) -> None:
        output = layer.mlp.multiplied(layer.summable(self.wiring.mlp_output(layer)))
        self._note(output - mlp * self.wiring.units[layer.index], layer.index)

    def _note(self, delta: Tensor, layer: int) -> None:
        held = self.wiring.outputs.get(len(self.wiring.deltas))
        delta = delta if held is None else delta + held.change.to(delta)
        self.wiring.deltas.append(delta.to(self.outputs[0].device) / self.wiring.units[layer])


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _last_module(layer: Layer, sublayer: Sublayer) -> Any:
    """The module whose output, times the multiplier, is added to the residual stream."""
    if sublayer is layer.mlp and layer.own_width:
        return layer.block.post_per_layer_input_norm
    if sublayer.norm_after.is_present:
        return sublayer.norm_after.envoy
    return layer.out if sublayer is layer.attention else sublayer.modules[-1]


def _head_outputs(layer: Layer, chosen: list[int]) -> Float[Tensor, "head prompt pos d"]:
    """Wait for the layer's heads, and give what these add to the residual stream."""
    heads = layer.out.input
    scaled = layer.rescale(heads.reshape(-1, layer.n_heads, layer.d_head))[:, chosen]
    return (layer.summable(scaled).transpose(0, 1) @ layer.writing(chosen)).unflatten(1, heads.shape[:2])


def _refuse_edited_norm(norm: Norm, residual: Tensor) -> None:
    if norm.envoy is None:
        return
    expected = norm(residual)
    if not torch.allclose(norm.envoy.output, expected, rtol=1e-2, atol=1e-4, equal_nan=True):
        raise InputError(
            f"{norm.envoy.path}'s output was edited, but the receivers behind it now each have their own input. "
            "Edit its input, the projections' outputs, or `model.receiver(...).input` instead."
        )
