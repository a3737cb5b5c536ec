"""Where a family of transformers keeps its norms and projections."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

from ..errors import InputError, choose
from ..graph import Graph

if TYPE_CHECKING:
    import numpy as np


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
    attention_out: str
    qkv_layout: str
    parallel: bool
    n_layers: int
    n_heads: int
    n_kv_heads: int
    valid: np.ndarray
    feeds: np.ndarray
    crosses: np.ndarray
    """These three are the graph's tables of the same names."""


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

    def __post_init__(self) -> None:
        choose("qkv_layout", self.qkv_layout, ("concatenated", "interleaved"))
        for name in ("qkv", "mlp"):
            paths = getattr(self, name)
            object.__setattr__(self, name, (paths,) if isinstance(paths, str) else tuple(paths))
        if len(self.qkv) not in (1, 3):
            raise InputError(f"qkv is {self.qkv!r}. Name one fused projection, or those of q, k and v.")

    @property
    def block_paths(self) -> list[str]:
        """The modules that it names inside each block."""
        paths = [self.attention_norm, *self.qkv, self.attention_out, self.attention_post_norm]
        paths += [self.mlp_norm, *self.mlp, self.mlp_post_norm]
        return [path for path in paths if path]

    def missing(self, model: Any) -> str | None:
        """The first path that `model` does not have."""
        paths = [self.blocks, self.final_norm, self.unembedding]
        present = dict(model.named_modules(remove_duplicate=False))
        layers = range(getattr(model.config.get_text_config(), "num_hidden_layers", 1))
        paths += [f"{self.blocks}.{layer}.{path}" for layer in layers for path in self.block_paths]
        return next((path for path in paths if path not in present), None)

    def graph(self, config: Any) -> Graph:
        text = config.get_text_config()
        heads = text.num_attention_heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        parallel = bool(_setting(self.parallel, text))
        return Graph(text.num_hidden_layers, heads, kv_heads, parallel, self.attention_post_norm is not None)

    def layout(self, config: Any) -> Layout:
        graph, multiplier = self.graph(config), float(_setting(self.residual_scale, config.get_text_config()))
        return Layout(
            blocks=self.blocks,
            final_norm=self.final_norm,
            unembedding=self.unembedding,
            attention=SublayerLayout(
                norm_before=self.attention_norm,
                modules=self.qkv,
                norm_after=self.attention_post_norm,
                multiplier=multiplier,
            ),
            mlp=SublayerLayout(
                norm_before=self.mlp_norm or self.attention_norm,
                modules=self.mlp,
                norm_after=self.mlp_post_norm,
                multiplier=multiplier,
            ),
            attention_out=self.attention_out,
            qkv_layout=self.qkv_layout,
            parallel=graph.parallel,
            n_layers=graph.n_layers,
            n_heads=graph.n_heads,
            n_kv_heads=graph.n_kv_heads,
            valid=graph.valid,
            feeds=graph.feeds,
            crosses=graph.crosses,
        )


def _setting(value: bool | float | str, config: Any) -> bool | float:
    if not isinstance(value, str):
        return value
    if not hasattr(config, value):
        raise InputError(f"The model's config has no field {value!r}. Give the value itself.")
    return getattr(config, value)


_LLAMA = Architecture()
_GPT2 = Architecture(
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
)
_GEMMA2 = Architecture(
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)
_NORMS_AFTER = Architecture(
    attention_norm=None,
    attention_post_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_post_norm="post_feedforward_layernorm",
)

FAMILIES: dict[str, Architecture] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma"], _LLAMA),
    # In a mixture of experts, `mlp` is the whole block of router and experts.
    **dict.fromkeys(["mixtral", "qwen2_moe", "qwen3_moe"], _LLAMA),
    "gpt2": _GPT2,
    "gptj": replace(
        _GPT2,
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        attention_out="attn.out_proj",
        mlp_norm=None,
        parallel=True,
    ),
    "gpt_neox": Architecture(
        blocks="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        qkv=("attention.query_key_value",),
        qkv_layout="interleaved",
        attention_out="attention.dense",
        parallel="use_parallel_residual",
    ),
    "opt": Architecture(
        blocks="model.decoder.layers",
        final_norm="model.decoder.final_layer_norm",
        attention_norm="self_attn_layer_norm",
        attention_out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp=("fc1", "activation_fn", "fc2"),
    ),
    "phi": Architecture(
        final_norm="model.final_layernorm", attention_out="self_attn.dense", mlp_norm=None, parallel=True
    ),
    "phi3": Architecture(qkv=("self_attn.qkv_proj",)),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "gemma3": replace(_GEMMA2, blocks="model.language_model.layers", final_norm="model.language_model.norm"),
    "exaone4": _NORMS_AFTER,
    "granite": Architecture(residual_scale="residual_multiplier"),
    "granitemoe": Architecture(residual_scale="residual_multiplier", mlp=("block_sparse_moe",)),
}


def candidates(model: Any) -> list[Architecture]:
    """The known architectures that `model` has the modules for: its own family's, or else any."""
    own = FAMILIES.get(model.config.model_type)
    known = [own] if own else list(dict.fromkeys(FAMILIES.values()))
    fitting = [each for each in known if each.missing(model) is None and _has_fields(each, model.config)]
    # One that leaves some of a block's modules unnamed is the less likely one.
    return sorted(fitting, key=lambda each: -len(each.block_paths))


def _has_fields(each: Architecture, config: Any) -> bool:
    named = [value for value in (each.parallel, each.residual_scale) if isinstance(value, str)]
    return all(hasattr(config.get_text_config(), name) for name in named)
