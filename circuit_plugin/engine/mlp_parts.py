"""The modules inside an MLP that backward rules and neurons need, found by their usual names."""

from __future__ import annotations

from typing import Any

from ..errors import InputError

ACTIVATIONS = ("act", "act_fn", "activation", "activation_fn", "gelu_impl")
DOWN_PROJECTIONS = ("down_proj", "c_proj", "fc2", "fc_out", "dense_4h_to_h")


def _inside(block: Any, paths: tuple[str, ...]) -> dict[str, Any]:
    return {name: part for path in paths for name, part in block.get_submodule(path).named_modules(prefix=path)}


def activations(block: Any, paths: tuple[str, ...]) -> list[Any]:
    """`block` is a torch module, and `paths` those of its MLP."""
    if not (found := [part for name, part in _inside(block, paths).items() if name.split(".")[-1] in ACTIVATIONS]):
        raise InputError("This model's MLPs have no module for their activation, which RelP needs. Use gim or eap.")
    return list(dict.fromkeys(found))


def is_gated(block: Any, paths: tuple[str, ...]) -> bool:
    return any("gate" in name for part in _inside(block, paths).values() for name, _ in part.named_parameters())


def down_projection(block: Any, paths: tuple[str, ...]) -> Any:
    """Its input is the MLP's neurons."""
    parts = _inside(block, paths)
    found = [part for name, part in parts.items() if name.split(".")[-1] in DOWN_PROJECTIONS]
    if len(found) != 1 or any("expert" in name for name in parts):
        raise InputError("This model's MLPs are mixtures of experts, or have no one down projection, so no neurons.")
    return found[0]


def input_width(projection: Any) -> int:
    return projection.in_features if hasattr(projection, "in_features") else projection.nx  # GPT-2's Conv1D
