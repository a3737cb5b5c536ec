"""Every use of a private part of torch or transformers. tests/test_internals.py names each, and tests it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    """The hooks that run before and after a module's forward pass, by their handles' numbers."""
    return {**module._forward_pre_hooks, **module._forward_hooks}


def compiled_child(path: str) -> str | None:
    """If this is the path of a module inside torch.compile's wrapper, the wrapper's."""
    return path.removesuffix("._orig_mod") if path.endswith("._orig_mod") else None


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_layout(weight: Tensor, rows: int) -> Tensor:
    """A copy of a weight, laid out for products with about this many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)


def attention_implementation(model: Any) -> str:
    """transformers has a public way to set it, and none to read it."""
    return model.config.get_text_config()._attn_implementation


def set_attention_implementation(model: Any, name: str) -> None:
    """The public way also checks and logs, and passes over some older families, whose plain kernel is always there."""
    model.config.get_text_config()._attn_implementation = name
