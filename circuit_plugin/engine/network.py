"""The user's model while the engine holds it: frozen, in evaluation mode, and restored afterwards."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers.activations import NewGELUActivation

from ..errors import InputError
from .cpu import FrozenProducts, attention_kernel, empty_bytes, has_bfloat16
from .gemma4 import own_embeddings, stream_units
from .layer import Layer
from .layer_kinds import layer_class
from .nnsight_internals import module_of
from .norm import Norm
from .projections import Widened, stored_weights, wide
from .rules import PLAIN, SoftAttention
from .sandbox import passes_gradients
from .thrift import Thrift
from .torch_internals import attention_implementation, hooks_of, set_attention_implementation

if TYPE_CHECKING:
    from collections.abc import Callable

    from jaxtyping import Float, Int

    from ..models.architecture import Layout
    from .rules import Rules

EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


class Network:
    """Use as `with Network(model, layout) as net`, with an nnsight model and `Architecture.layout`.

    Gradients are off inside it until they are asked for.
    Nothing that is read from the weights outlives the block, except in `packed` (see `FrozenProducts`).
    """

    def __init__(self, model: Any, layout: Layout, packed: dict[Any, Tensor] | None = None) -> None:
        self.model, self.layout, self.packed = model, layout, packed
        self.blocks = list(model.get(layout["blocks"]))[: layout["n_layers"]]
        self.final_norm = model.get(layout["final_norm"])
        self.unembedding = model.get(layout["unembedding"])
        self.n_heads = layout["n_heads"]
        self.n_qkv = layout["n_qkv"]
        self.graph, self.thrift = layout["graph"], Thrift()
        _, self.n_senders, self.n_receivers = self.graph.shape
        self.is_mlp = np.arange(self.n_receivers) % (self.n_qkv + 1) == self.n_qkv
        self.buffers: dict[str, Tensor] = {}
        self.cpu_bfloat16 = self.autocasts = False
        # A checkpoint that was saved during training may still ask for outputs that skipped modules cannot give.
        config = module_of(model).config
        asked = [
            name for name in EXTRA_OUTPUTS if any(getattr(x, name, False) for x in (config, config.get_text_config()))
        ]
        self.options = dict.fromkeys(["use_cache", *asked], False) | (
            {} if config.return_dict else {"return_dict": True}
        )

    def __enter__(self) -> Network:
        module = module_of(self.model)
        self.training = [part for part in module.modules() if part.training]
        self.trainable = [weight for weight in module.parameters() if weight.requires_grad]
        # The same function as one kernel rather than eight.
        self.gelus = [
            (part, name, child)
            for part in module.modules()
            for name, child in part.named_children()
            if type(child) is NewGELUActivation and not hooks_of(child)
        ]
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.no_grad())
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            # Autocast would round the sums that must stay in float32. In a sandbox no weight shows its device.
            for kind in {weight.device.type for weight in module.parameters()} - {"meta"} | {"cpu", "cuda"}:
                undo.enter_context(torch.autocast(kind, enabled=False))
            undo.callback(self._set_state, False)
            self._set_state(True)
            self.one_token = torch.zeros(1, 1, dtype=torch.long)
            self.trace(self.one_token, self._inspect, unembed=True)
            self.one_token = self.one_token.to(self.device)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.buffers.clear()
        self.undo.close()

    def _set_state(self, held: bool) -> None:
        for part in self.training:
            part.training = not held
        for weight in self.trainable:
            weight.requires_grad_(not held)
        for part, name, child in self.gelus:
            setattr(part, name, torch.nn.GELU("tanh") if held else child)

    def _inspect(self) -> None:
        like = self.blocks[0].input
        self.autocasts = torch.is_autocast_enabled(like.device.type)
        torch.set_autocast_enabled(like.device.type, False)
        self.dtype, self.device, self.d_model = wide(like.dtype), like.device, like.shape[-1]
        self.cpu_bfloat16 = like.dtype == torch.bfloat16 and has_bfloat16(like.device)
        self.products = FrozenProducts(module_of(self.model), self.packed)
        self.unpacked = FrozenProducts(module_of(self.model), None)
        attention = self.layout["attention"]
        self.gradients = passes_gradients(self.blocks[0].get(attention["norm_before"] or attention["modules"][0]), like)
        kind = layer_class(self.layout, sandboxed=not self.gradients)
        self.units = stream_units(self.blocks, self.layout)
        self.layers = [
            kind(block, index, self.layout, like, self.products, self.thrift, self.units[index])
            for index, block in enumerate(self.blocks)
        ]
        self.devices = list(dict.fromkeys(layer.device for layer in self.layers))
        kernel = attention_implementation(module_of(self.model))
        self.fuses_attention = kernel != "eager" and like.device.type in ("cpu", "cuda", "xpu")
        self.d_input = self.d_model + sum(layer.own_width for layer in self.layers)
        """The width of the input's output: the residual stream, then any embeddings of single layers."""
        self.returns_tuple = isinstance(self.blocks[0].output, tuple)
        self.bypass(self.layers[1:])
        self.final_like = self.final_norm.input
        self.last_norm = Norm(self.final_norm, self.final_like, self.units[-1])
        sample = torch.tensor([[[-300.0, 1.0, 300.0]]]).to(self.final_like)
        self.unembedding.skip(sample)
        self.caps_logits = not torch.equal(self.model.output.logits.to(sample), sample)

    def trace(self, ids: Int[Tensor, "pair pos"], body: Callable[[], Any], unembed: bool = False) -> Any:
        """Run `body` alongside the model's forward pass on `ids`, which skips its unembedding by default."""
        self.ids = ids
        with attention_kernel(self.cpu_bfloat16, ids.shape[1]), self.thrift.saving():
            return self._trace(ids, body, unembed)

    def trace_by(self, rules: Rules, ids: Int[Tensor, "pair pos"], body: Callable[[], Any]) -> Any:
        """As `trace`, with the model's attention under these rules."""
        if not (rules["soften_attention"] and torch.is_grad_enabled()):
            return self.trace(ids, body)
        with SoftAttention() as softened:
            result = self.trace_plainly(ids, body)
        if not softened.was_used:
            raise InputError("This model's attention has no softmax that GIM can reach. Use relp or eap.")
        return result

    def trace_plainly(self, ids: Int[Tensor, "pair pos"], body: Callable[[], Any]) -> Any:
        """As `trace`, with the attention kernel that forms its weights. A server's sandbox does not allow that."""
        with self.plain_attention():
            return self.trace(ids, body)

    def plain_attention(self) -> ExitStack:
        """Switch to that kernel, until the result is exited."""
        module, undo = module_of(self.model), ExitStack()
        undo.callback(set_attention_implementation, module, attention_implementation(module))
        set_attention_implementation(module, "eager")
        return undo

    def _trace(self, ids: Tensor, body: Callable[[], Any], unembed: bool) -> Any:
        # Stopping the trace early would raise an exception, whose frames keep tensors until a collection.
        results = []
        with self.model.trace(input_ids=ids, **self.options):
            if self.autocasts:
                # A Trainer wraps the forward pass in autocast. That wrapper puts its own state back when it ends.
                torch.set_autocast_enabled(self.blocks[0].input.device.type, False)
            results.append(body())
            if not unembed:
                self.unembedding.skip(self.unembedding.input[:, :1, :1])
        return results.pop()

    def in_trace(self, body: Callable[[], Any]) -> Any:
        """Run `body`, which calls modules. A sandbox serves such calls only inside a trace."""
        return body() if self.gradients else self.trace(self.one_token, body)

    def take_input(self) -> Float[Tensor, "pair_pos d_input"]:
        """Read what enters the first block. The model carries zeros from here on; the engine keeps the sums."""
        embedded = self.blocks[0].input
        self.blocks[0].input = torch.zeros_like(embedded)
        stream = embedded.to(self.dtype) if self.units[0] == 1 else embedded.to(self.dtype) / self.units[0]
        if self.d_input > self.d_model:
            decoder = self.model.get(self.layout["blocks"].rpartition(".")[0])
            stream = torch.cat([stream, own_embeddings(decoder, self.ids.to(self.device), embedded).to(stream)], -1)
        return stream.flatten(0, 1)

    def bypass(self, layers: list[Layer]) -> None:
        for layer in layers:
            blank = layer.block.input
            layer.block.skip((blank, None) if self.returns_tuple else blank)

    def logits(
        self,
        residual: Float[Tensor, "answer d_model"],
        tokens: Int[Tensor, "vocab"] | None = None,
        rules: Rules = PLAIN,
    ) -> Float[Tensor, "answer vocab"]:
        """The model's logits for these final residuals: for all tokens, or only for `tokens`."""
        return self.unembed(self.in_trace(lambda: self.last_norm(residual.to(self.final_like), rules)), tokens)

    def unembed(
        self, normed: Float[Tensor, "answer d_model"], tokens: Int[Tensor, "vocab"] | None = None
    ) -> Float[Tensor, "answer vocab"]:
        """The same, from after the final norm."""
        logits = self.in_trace(lambda: self.uncapped(normed, tokens))
        if self.caps_logits:
            logits = self.trace(self.one_token, lambda: self._capped(logits), unembed=True)
        return logits.to(self.device, self.dtype)

    def uncapped(self, x: Tensor, tokens: Tensor | None) -> Tensor:
        """The unembedding alone."""
        stored = stored_weights(self.unembedding)
        if stored is None:
            logits = self.unembedding(x.to(self.final_like))
            return logits if tokens is None else logits[:, tokens.to(logits.device)]
        weight, bias = stored
        if tokens is not None:
            rows = tokens.to(weight.device)
            weight, bias = weight[rows], None if bias is None else bias[rows]
        if weight.dtype == self.dtype:
            return self.unpacked.linear(x.to(weight), weight, bias)
        # Sixteen-bit logits are too coarse. Pythia's share an offset so large that bfloat16 has them in steps of 8.
        logits = Widened.apply(x.to(weight.device, self.dtype), weight)
        return logits if bias is None else logits + bias

    def _capped(self, logits: Tensor) -> Tensor:
        """Pass logits through whatever the model does after its unembedding, such as a soft cap."""
        self.bypass(self.layers)
        self.unembedding.skip(logits[None])
        return self.model.output.logits[0]

    def buffer(self, name: str, *shape: int, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """Uninitialised scratch space. A CPU's is reused by the next call with this name: fresh pages are slow."""
        dtype = dtype or self.dtype
        if device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        size = math.prod(shape) * dtype.itemsize
        if name not in self.buffers or len(self.buffers[name]) < size:
            self.buffers.pop(name, None)
            self.buffers[name] = empty_bytes(size)
        return self.buffers[name][:size].view(dtype).view(shape)
