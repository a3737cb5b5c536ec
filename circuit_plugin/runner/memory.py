"""How much memory a token costs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..graph import Graph


def heads_width(config: Any) -> int:
    """The numbers that a layer's heads give for one token, before their projection."""
    text = config.get_text_config()
    d_head = getattr(text, "v_head_dim", None) or getattr(text, "head_dim", None)
    return text.num_attention_heads * (d_head or text.hidden_size // text.num_attention_heads)


def recorded_width(config: Any) -> int:
    """The numbers that stand for one token's senders: the input, and each layer's heads and MLP."""
    text = config.get_text_config()
    return text.hidden_size + text.num_hidden_layers * (heads_width(config) + text.hidden_size)


def token_bytes(graph: Graph, config: Any, gradients: bool = True, steps: int = 1) -> int:
    """An estimate of the working memory that each token needs."""
    text = config.get_text_config()
    d_model = text.hidden_size
    d_mlp = getattr(text, "intermediate_size", None) or 4 * d_model
    per_layer = (20 + steps) * d_model + 2 * d_mlp if gradients else 14 * d_model
    return 4 * (graph.n_layers * per_layer + (len(graph.finest.senders) + graph.n_qkv) * d_model)


def search_bytes(graph: Graph, config: Any) -> int:
    """The most that ACDC holds for each token: two runs, and an input of its own for each receiver."""
    inputs = len(graph.finest.receivers) * config.get_text_config().hidden_size
    return token_bytes(graph, config, gradients=False) + 4 * inputs
