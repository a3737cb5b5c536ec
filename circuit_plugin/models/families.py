"""The families that are built in, and which of their architectures to try on a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..graph.graph import ATTENTION_INPUTS
from .architecture import Architecture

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
_FALCON = replace(
    _GPT2,
    attention_norm="input_layernorm",
    qkv=("self_attention.query_key_value",),
    qkv_layout="interleaved",
    attention_out="self_attention.dense",
    mlp_norm="post_attention_layernorm",
)
_OPT = Architecture(
    blocks="model.decoder.layers",
    final_norm="model.decoder.final_layer_norm",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp=("fc1", "activation_fn", "fc2"),
)
_COHERE = Architecture(mlp_norm=None, parallel=True)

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
    "opt": _OPT,
    "xglm": replace(_OPT, blocks="model.layers", final_norm="model.layer_norm"),
    "biogpt": replace(_OPT, blocks="biogpt.layers", final_norm="biogpt.layer_norm", unembedding="output_projection"),
    "persimmon": Architecture(
        final_norm="model.final_layernorm",
        qkv=("self_attn.query_key_value",),
        qkv_layout="interleaved",
        attention_out="self_attn.dense",
    ),
    "mpt": Architecture(
        blocks="transformer.blocks",
        final_norm="transformer.norm_f",
        attention_norm="norm_1",
        qkv=("attn.Wqkv",),
        attention_out="attn.out_proj",
        mlp_norm="norm_2",
        mlp=("ffn.up_proj", "ffn.act", "ffn.down_proj"),
    ),
    "vaultgemma": Architecture(mlp_norm="pre_feedforward_layernorm"),
    "apertus": Architecture(attention_norm="attention_layernorm", mlp_norm="feedforward_layernorm"),
    "phi": Architecture(
        final_norm="model.final_layernorm", attention_out="self_attn.dense", mlp_norm=None, parallel=True
    ),
    "phi3": Architecture(qkv=("self_attn.qkv_proj",)),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], replace(_GEMMA2, attention_inputs="layer", gemma4=True)),
    "exaone4": _NORMS_AFTER,
    **dict.fromkeys(["olmo2", "olmo3"], replace(_NORMS_AFTER, attention_inputs="projection")),
    "olmoe": Architecture(attention_inputs="projection"),
    "gpt_neo": replace(
        _GPT2,
        qkv=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        attention_out="attn.attention.out_proj",
    ),
    "falcon": _FALCON,
    # Its MLP module adds the residual stream itself, so the parts inside are named.
    "bloom": replace(_FALCON, mlp=("mlp.dense_h_to_4h", "mlp.gelu_impl", "mlp.dense_4h_to_h")),
    **dict.fromkeys(["cohere", "cohere2"], _COHERE),
    "glm4": Architecture(attention_post_norm="post_self_attn_layernorm", mlp_post_norm="post_mlp_layernorm"),
    "gpt_oss": Architecture(mlp_returns_more=True),
    "llama4_text": Architecture(mlp=("feed_forward",), mlp_returns_more=True),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], Architecture(attention_inputs="layer")),
    **dict.fromkeys(
        ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"],
        Architecture(attention_inputs="layer", other_attention_out="linear_attn.out_proj"),
    ),
    "granite": Architecture(residual_scale="residual_multiplier"),
    "granitemoe": Architecture(residual_scale="residual_multiplier", mlp=("block_sparse_moe",)),
}
"""By the `model_type` of a model's text config."""
VARIANTS = {
    "falcon": [
        replace(_FALCON, attention_norm="ln_attn", mlp_norm="ln_mlp", parallel=True),
        replace(_FALCON, mlp_norm=None, parallel=True),
    ]
}
"""Other blocks that a family's config can ask for."""


def own_family(model: Any) -> list[Architecture]:
    """The architectures of the model's own family, if that is built in."""
    kind = model.config.get_text_config().model_type
    return [_placed(each, model) for each in [FAMILIES[kind], *VARIANTS.get(kind, [])]] if kind in FAMILIES else []


def candidates(model: Any) -> list[Architecture]:
    """The architectures that `model` has the modules for, likeliest first: its own family's, or else any."""
    known = own_family(model)
    if not known:
        known = [_placed(each, model) for each in dict.fromkeys([*FAMILIES.values(), *VARIANTS["falcon"]])]
        known = [each for each in known if not each.gemma4]
        known += [replace(each, attention_inputs="projection") for each in known if len(each.qkv) == 3]
        known += [replace(each, attention_inputs="layer") for each in known if each.attention_norm]
    fitting = [each for each in dict.fromkeys(known) if each.missing(model) is None and _has_fields(each, model.config)]
    # Finer inputs come first. One that leaves some of a block's modules unnamed is the less likely one.
    return sorted(fitting, key=lambda each: (ATTENTION_INPUTS.index(each.attention_inputs), -len(each.block_paths)))


def _placed(architecture: Architecture, model: Any) -> Architecture:
    """In a model that also sees images or hears, the language model stands deeper."""
    if model.config.get_text_config() is model.config or not architecture.blocks.startswith("model."):
        return architecture
    paths = {id(part): path for path, part in model.named_modules()}
    decoder, unembedding = (paths.get(id(part)) for part in (model.get_decoder(), model.get_output_embeddings()))
    if not (decoder and unembedding):
        return architecture
    if hasattr(model.get_decoder(), "lm_head"):
        decoder += ".model"
    blocks, final_norm = (
        decoder + path.removeprefix("model") for path in (architecture.blocks, architecture.final_norm)
    )
    return replace(architecture, blocks=blocks, final_norm=final_norm, unembedding=unembedding)


def _has_fields(each: Architecture, config: Any) -> bool:
    named = [value for value in (each.parallel, each.residual_scale) if isinstance(value, str)]
    return all(hasattr(config.get_text_config(), name) for name in named)
