"""Why a model cannot be taken apart into edges, as far as its config and its modules tell."""

from __future__ import annotations

from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

RECURRENT = ("mamba", "conv", "recurrent", "lightning", "hybrid")
"""Parts of the names that configs give to layers that have no keys and values."""


def quantisation(model: Any) -> str | None:
    """What shows that the weights are not plain floating-point numbers."""
    if method := getattr(getattr(model, "hf_quantizer", None), "quantization_config", None):
        return f"by {getattr(method.quant_method, 'value', method.quant_method)}"
    for path, part in model.named_modules():
        whole_numbers = [x.dtype for x in part.parameters(recurse=False) if not x.is_floating_point()]
        if whole_numbers or type(part).__module__.startswith("torch.ao."):
            return f"in {path}"
    return None


def rescales_stream(model: Any) -> bool:
    """As Gemma 4 does, which has an architecture of its own. In 16 bits the self-check could miss a factor near 1."""
    return any(hasattr(part, "layer_scalar") for part in model.modules())


def block_modules(model: Any) -> list[str]:
    """The names of the modules in the model's blocks, which are taken to be its largest list of modules."""
    lists = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList)]
    blocks: Any = max(lists, key=lambda part: sum(weight.numel() for weight in part.parameters()), default=[])
    return list(dict.fromkeys(name for block in blocks for name, _ in block.named_children()))


def structural_cause(model: Any) -> str | None:
    """What the graph cannot describe in this model's blocks, as a clause."""
    config = model.config.get_text_config()
    kinds = [*(getattr(config, "layer_types", None) or ()), *(getattr(config, "layers_block_type", None) or ())]
    if odd := next((kind for kind in kinds if any(word in str(kind) for word in RECURRENT)), None):
        return f"it has layers of the kind {odd!r}, which have no heads with keys and values"
    names = " ".join(block_modules(model))
    if "encoder_attn" in names or "cross_attn" in names:
        return "it is the decoder half of a model whose blocks also attend to an encoder"
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or "intermediate output" in names:
        return "it is an encoder run as a decoder, whose modules add or normalise the residual stream themselves"
    if any(word in names for word in ("hyper_connection", "_hc", "altup")):
        return "it has several residual streams, which each block mixes"
    if any(word in names for word in ("mixer", "temporal_block", "mamba")):
        return "it has recurrent layers, which have no attention heads"
    if not getattr(config, "num_attention_heads", None):
        return "it has no attention heads"
    if not getattr(config, "do_layer_norm_before", True) or getattr(
        config, "apply_residual_connection_post_layernorm", False
    ):
        return "it normalises the residual stream itself, so that is no sum of its parts' outputs"
    return None


def active_dropout(model: Any) -> str | None:
    """The first module that draws random numbers in the mode that it is in."""
    for path, part in model.named_modules():
        rates = [x for name, x in vars(part).items() if "drop" in name or "jitter" in name]
        rates += [part.p] if isinstance(part, torch.nn.Dropout) else []
        if part.training and any(isinstance(rate, float) and rate > 0 for rate in rates):
            return path
    return None


def has_trainers_autocast(model: Any) -> bool:
    """accelerate wraps a model's forward pass for mixed precision, and keeps the plain one under this name."""
    return hasattr(model, "_original_forward")
