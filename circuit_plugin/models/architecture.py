"""Where a family of transformers keeps its norms and projections."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

from ..errors import InputError, choose
from ..graph import Graph
from ..graph.graph import ATTENTION_INPUTS

if TYPE_CHECKING:
    from ..graph.tables import EdgeTables


class SublayerLayout(TypedDict):
    """Paths inside a block. The sublayer adds `multiplier * norm_after(modules(norm_before(x)))`."""

    norm_before: str | None
    modules: tuple[str, ...]
    norm_after: str | None
    multiplier: float


class Layout(TypedDict):
    """All that the engine knows of a model, as plain data that can travel to a server."""

    blocks: str
    final_norm: str
    unembedding: str
    attention: SublayerLayout
    mlp: SublayerLayout
    attention_outs: list[str]
    """The output projection is the first of these that a block has."""
    attention_inputs: str
    mlp_returns_more: bool
    qkv_layout: str
    parallel: bool
    n_layers: int
    n_heads: int
    n_kv_heads: int
    n_qkv: int
    key_layers: tuple[int, ...]
    gemma4: bool
    graph: EdgeTables


@dataclass(frozen=True)
class Architecture:
    """Module paths in a causal language model. The defaults describe Llama.

    The first three start at the model, and the others at one of its blocks.
    """

    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    unembedding: str = "lm_head"
    attention_norm: str | None = "input_layernorm"
    """None where attention reads the residual stream as it is."""
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three projections, or a single fused one."""
    qkv_layout: str = "concatenated"
    """Of a fused projection: "concatenated" (all q, all k, all v) or "interleaved" (q, k, v by head)."""
    attention_out: str = "self_attn.o_proj"
    attention_post_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    """None where the MLP shares the attention's norm, or like attention has none."""
    mlp: tuple[str, ...] = ("mlp",)
    """The modules that make up the MLP, in order."""
    parallel: bool | str = False
    """Whether the MLP reads the block's input, or the config field that says so."""
    residual_scale: float | str = 1.0
    """What attention and MLP outputs are multiplied by, or the config field that holds it."""
    mlp_post_norm: str | None = None
    attention_inputs: str = "head"
    """How finely they can be split: by "head"; by "projection", under a norm across heads; or not within a "layer",
    as in latent or linear attention. `qkv` is then not used."""
    other_attention_out: str | None = None
    """The output projection of the layers that have another kind of attention."""
    mlp_returns_more: bool = False
    """Whether an MLP may return a tuple, with its output first."""
    gemma4: bool = False
    """Whether its blocks are Gemma 4's, which engine/gemma4.py describes."""

    def __post_init__(self) -> None:
        choose("qkv_layout", self.qkv_layout, ("concatenated", "interleaved"))
        choose("attention_inputs", self.attention_inputs, ATTENTION_INPUTS)
        for name in ("qkv", "mlp"):
            paths = getattr(self, name)
            object.__setattr__(self, name, (paths,) if isinstance(paths, str) else tuple(paths))
        if len(self.qkv) not in (1, 3):
            raise InputError(f"qkv is {self.qkv!r}. Name one fused projection, or those of q, k and v.")
        if self.attention_inputs == "projection" and len(self.qkv) != 3:
            raise InputError("Inputs by projection need those of q, k and v. For a fused one, choose 'layer'.")
        if self.attention_inputs == "layer" and not self.attention_norm:
            raise InputError("One input for a layer needs a norm before its attention. Name it as attention_norm.")

    @property
    def projections(self) -> tuple[str, ...]:
        return () if self.attention_inputs == "layer" else self.qkv

    @property
    def block_paths(self) -> list[str]:
        """The modules that it names inside each block."""
        paths = [self.attention_norm, *self.projections, self.attention_out, self.attention_post_norm]
        paths += [self.mlp_norm, *self.mlp, self.mlp_post_norm]
        return [path for path in paths if path]

    def missing(self, model: Any) -> str | None:
        """The first path that `model` does not have."""
        paths = [self.blocks, self.final_norm, self.unembedding]
        present = dict(model.named_modules(remove_duplicate=False))
        layers = range(getattr(model.config.get_text_config(), "num_hidden_layers", 1))
        paths += [f"{self.blocks}.{layer}.{path}" for layer in layers for path in self.block_paths]
        other = (self.attention_out, self.other_attention_out or self.attention_out)
        return next((path for path in paths if path not in present and path.replace(*other) not in present), None)

    def graph(self, config: Any) -> Graph:
        text = config.get_text_config()
        heads = text.num_attention_heads
        kv_heads = _key_value_heads(text) if self.attention_inputs == "head" else heads
        parallel = bool(_setting(self.parallel, text))
        coupled = self.attention_post_norm is not None
        graph = Graph(
            text.num_hidden_layers, heads, kv_heads, parallel, coupled, attention_inputs=self.attention_inputs
        )
        return replace(graph, key_layers=_key_layers(text)) if self.gemma4 else graph

    def layout(self, config: Any) -> Layout:
        graph, multiplier = self.graph(config), float(_setting(self.residual_scale, config.get_text_config()))
        return Layout(
            blocks=self.blocks,
            final_norm=self.final_norm,
            unembedding=self.unembedding,
            attention=SublayerLayout(
                norm_before=self.attention_norm,
                modules=self.projections,
                norm_after=self.attention_post_norm,
                multiplier=multiplier,
            ),
            mlp=SublayerLayout(
                norm_before=self.mlp_norm or self.attention_norm,
                modules=self.mlp,
                norm_after=self.mlp_post_norm,
                multiplier=multiplier,
            ),
            attention_outs=[path for path in (self.attention_out, self.other_attention_out) if path],
            attention_inputs=self.attention_inputs,
            mlp_returns_more=self.mlp_returns_more,
            qkv_layout=self.qkv_layout,
            parallel=graph.parallel,
            n_layers=graph.n_layers,
            n_heads=graph.n_heads,
            n_kv_heads=graph.n_kv_heads,
            n_qkv=graph.n_qkv,
            key_layers=graph.key_layers,
            gemma4=self.gemma4,
            graph=graph.portable(),
        )


def _key_value_heads(config: Any) -> int:
    if getattr(config, "new_decoder_architecture", False):  # Falcon has its own names.
        return config.num_kv_heads
    if getattr(config, "multi_query", False):
        return 1
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def _key_layers(config: Any) -> tuple[int, ...]:
    """The last layers take the keys and values of the last other layer of their kind."""
    kinds, shared = config.layer_types, getattr(config, "num_kv_shared_layers", 0)
    sources = {kind: layer for layer, kind in enumerate(kinds[: len(kinds) - shared])}
    return tuple(min(layer, sources.get(kind, layer)) for layer, kind in enumerate(kinds)) if shared else ()


def _setting(value: bool | float | str, config: Any) -> bool | float:
    if not isinstance(value, str):
        return value
    if not hasattr(config, value):
        raise InputError(f"The model's config has no field {value!r}. Give the value itself.")
    return getattr(config, value)
