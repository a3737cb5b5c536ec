"""The methods by name. Each is imported when first asked for, so that listing them does not load torch."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import choose

if TYPE_CHECKING:
    from ..graph import Ranking

DEFAULT_METHOD = "learned"
METHODS = ("learned", "eap", "eap-ig", "acdc", "eap-acdc", "edge-pruning", "hisp", "subnetwork-probing", "exact")
"""Each is the function of that name in the module of that name."""
FORWARD_ONLY = ("acdc", "exact")
SIZED = ("learned", "edge-pruning")
"""The methods that aim at a number of `edges`."""
TRAINED = ("learned", "edge-pruning", "subnetwork-probing")
"""These learn masks over many steps, which turns a change of rounding into another circuit."""

SETTINGS = ("metric", "ablation", "granularity", "positions", "batch_size", "memory", "activations", "resume")


def _identifier(method: str) -> str:
    return choose("method", method, METHODS).replace("-", "_")


def find_method(method: str) -> Callable[..., Ranking]:
    name = _identifier(method)
    return getattr(import_module(f".{name}", __package__), name)


def method_options(method: str, given: Iterable[str] = ()) -> dict[str, Any]:
    """A method's own options with their defaults, after refusing any of `given` that it does not take."""
    known = [*_option_names(method), *SETTINGS, "seed"]
    for name in given:
        choose(f"option of {method}", name, known)
    return dict(find_method(method).__kwdefaults__ or {})


def _option_names(method: str) -> list[str]:
    """Read from the method's source, so that a mistake is refused before torch is imported."""
    name = _identifier(method)
    module = ast.parse(Path(__file__).with_name(f"{name}.py").read_bytes())
    (function,) = (each for each in module.body if isinstance(each, ast.FunctionDef) and each.name == name)
    return [argument.arg for argument in function.args.kwonlyargs]


def aimed_at(method: str, edges: int | None) -> dict[str, int]:
    """The option that tells a method the size that is wanted, if it has one."""
    return {"edges": edges} if edges is not None and method in SIZED else {}
