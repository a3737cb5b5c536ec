"""The methods by name. Each is imported when first asked for, so that listing them does not load torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import choose
from ..runner.settings import Settings
from . import options

if TYPE_CHECKING:
    from ..graph import Ranking


@dataclass(frozen=True)
class Method:
    options_class: type
    needs_gradients: bool = True
    trains: bool = False
    """Whether it learns masks over many steps, which turns a change of rounding into another circuit."""

    @property
    def options(self) -> dict[str, options.Option]:
        return {name: hint.__metadata__[0] for name, hint in self.options_class.__annotations__.items()}


DEFAULT_METHOD = "learned"
METHODS = {
    "learned": Method(options.LearnedOptions, trains=True),
    "eap": Method(options.EapOptions),
    "eap-ig": Method(options.EapIgOptions),
    "relp": Method(options.RuleOptions),
    "gim": Method(options.RuleOptions),
    "acdc": Method(options.AcdcOptions, needs_gradients=False),
    "eap-acdc": Method(options.EapAcdcOptions),
    "edge-pruning": Method(options.EdgePruningOptions, trains=True),
    "hisp": Method(options.HispOptions),
    "subnetwork-probing": Method(options.SubnetworkProbingOptions, trains=True),
    "exact": Method(options.ExactOptions, needs_gradients=False),
}
"""Each is the function of that name in the module of that name, with _ for -."""


def find_method(method: str) -> Callable[..., Ranking]:
    name = choose("method", method, METHODS).replace("-", "_")
    return getattr(import_module(f".{name}", __package__), name)


def method_options(method: str, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """All of a method's own options: the `given` ones, checked, and the defaults of the rest.

    `given` may also hold the settings that every method takes.
    """
    own, given = METHODS[choose("method", method, METHODS)].options, given or {}
    for name, value in given.items():
        choose(f"option of {method}", name, [*own, *Settings.__annotations__, "seed"])
        option = own.get(name)
        if option and option.check and value is not option.default:
            option.check(name, value)
    return {name: given.get(name, option.default) for name, option in own.items()}


def option_help(name: str) -> str:
    """What an option means, and its default, for each method that has it."""
    users: dict[str, list[str]] = {}
    for method, entry in METHODS.items():
        if option := entry.options.get(name):
            default = "" if option.default is None else f" Default: {option.default}."
            users.setdefault(option.help + default, []).append(method)
    return " ".join(f"{', '.join(methods)}: {text}" for text, methods in users.items())


def aimed_at(method: str, edges: int | None) -> dict[str, int]:
    """The option that tells a method the size that is wanted, if it has one."""
    return {"edges": edges} if edges is not None and "edges" in method_options(method) else {}
