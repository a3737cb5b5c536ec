"""How much memory a token costs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .batching import CHUNK_TOKENS

if TYPE_CHECKING:
    from ..graph import Graph


def heads_width(config: Any) -> int:
    """The numbers that a layer's heads give for one token, before their projection. The most, if layers differ."""
    text = config.get_text_config()

    def of_layer(layer: Any) -> int:
        d_head = getattr(layer, "v_head_dim", None) or getattr(layer, "head_dim", None)
        return layer.num_attention_heads * (d_head or layer.hidden_size // layer.num_attention_heads)

    return max(map(of_layer, text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]))


def recorded_width(config: Any) -> int:
    """The numbers that stand for one token's senders: the input, and each layer's heads and MLP."""
    text = config.get_text_config()
    own_embedding = getattr(text, "hidden_size_per_layer_input", None) or 0
    return text.hidden_size + text.num_hidden_layers * (heads_width(config) + text.hidden_size + own_embedding)


def token_bytes(graph: Graph, config: Any, gradients: bool = True, steps: int = 1) -> int:
    """The working memory that each token needs, in float32. The factors are fitted to counts of allocations."""
    text = config.get_text_config()
    d_model, layers, senders = text.hidden_size, graph.n_layers, len(graph.finest.senders)
    qkv = 3 * d_model if graph.attention_inputs != "head" else heads_width(config) * graph.n_qkv / graph.n_heads
    if not gradients:
        return int(4 * (layers * (4 * d_model + 2 * qkv) + (senders + 3 * graph.n_qkv) * d_model))
    # The activations are let go before the senders are contracted.
    passes = layers * ((10 + 1.5 * steps) * d_model + 2.5 * qkv + _mlp_values(text))
    contraction = layers * ((3 + steps) * d_model + qkv) + (senders + 2 * graph.n_qkv) * d_model
    return int(4 * max(passes, contraction))


def _mlp_values(text: Any) -> float:
    """What an MLP keeps for its backward pass. Models with RMS norms have gates, which double that."""
    width = getattr(text, "intermediate_size", None) or getattr(text, "ffn_dim", None) or 4 * text.hidden_size
    if experts := getattr(text, "num_experts_per_tok", None):
        width = experts * ((getattr(text, "moe_intermediate_size", None) or width) + text.hidden_size)
    return width * (3 if hasattr(text, "rms_norm_eps") else 1.5)


def pattern_bytes(graph: Graph, gradients: bool) -> int:
    """What each pair of a prompt's tokens adds, where attention is not one fused kernel."""
    return 4 * graph.n_heads * (2 * graph.n_layers * gradients + 3)


def chunk_bytes(graph: Graph, config: Any, gradients: bool) -> int:
    """What linear attention adds for each chunk of a prompt, to whose end it pads."""
    text = config.get_text_config()
    if not (heads := getattr(text, "linear_num_value_heads", None)):
        return 0
    keys, values = text.linear_key_head_dim, text.linear_value_head_dim
    layer = heads * (CHUNK_TOKENS * (8 * keys + 6 * values + 6 * CHUNK_TOKENS) + 3 * keys * values)
    return 4 * layer * (1 + gradients * text.layer_types.count("linear_attention"))


def search_bytes(graph: Graph, config: Any) -> int:
    """The most that ACDC holds for each token: two runs, and each receiver's input before and after a test."""
    inputs = len(graph.finest.receivers) * config.get_text_config().hidden_size
    return token_bytes(graph, config, gradients=False) + 9 * inputs
