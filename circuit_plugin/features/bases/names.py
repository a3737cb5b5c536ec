"""Names of sites and their nodes: `m3.f120`, `m3.error`, `m3.n17` for a dimension, each perhaps with `@position`."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...errors import InputError

SITE = r"input|(?:z|ao|a|mid|mo|m|r)(?:0|[1-9][0-9]*)"
_NODE = re.compile(rf"({SITE})\.(?:([fn])([0-9]{{1,9}})|error)(?:@(.+))?", re.DOTALL)
_HOOKS = {
    "hook_resid_post": "r",
    "hook_resid_mid": "mid",
    "hook_attn_out": "a",
    "hook_mlp_out": "m",
    "attn.hook_z": "z",
    "attn.hook_out": "ao",
    "mlp.hook_out": "mo",
}
# TransformerLens's newer names for the same places.
_ALIASES = {"hook_out": "r", "attn.o.hook_in": "z"}
_PAPER = {"resid": "r", "attn": "a", "mlp": "m"}


class Node(NamedTuple):
    site: str
    index: int | None  # type: ignore[assignment]
    """None for the site's error."""
    position: str | None = None
    neuron: bool = False

    def __str__(self) -> str:
        part = "error" if self.index is None else f"{'fn'[self.neuron]}{self.index}"
        return f"{self.site}.{part}" + ("" if self.position is None else f"@{self.position}")

    @property
    def anywhere(self) -> str:
        """Its name without a position, which is what labels are given to."""
        return str(self._replace(position=None))

    @classmethod
    def parse(cls, name: str) -> Node:
        """Names in the style of Marks et al., such as resid_5/3036, are read too."""
        text = str(name).strip()
        if paper := re.fullmatch(r"(?:embed|(resid|attn|mlp)_([0-9]+))/([0-9]{1,9})", text.lower()):
            return cls(f"{_PAPER[paper[1]]}{int(paper[2])}" if paper[1] else "input", int(paper[3]))
        head, at, position = text.partition("@")
        if not (found := _NODE.fullmatch(head.lower() + at + position)):
            raise InputError(f"{name!r} is not the name of a feature. Write it as m3.f120, or m3.error.")
        return cls(found[1], int(found[3]) if found[3] else None, found[4], found[2] == "n")


def site_of_hook(hook: str, rescales: bool) -> str:
    """The site that a TransformerLens hook name stands for.

    Unless the model `rescales` its sublayers' outputs, by a norm or a multiplier, those are just what they add.
    """
    if hook == "hook_embed":
        return "input"
    if found := re.fullmatch(r"blocks\.([0-9]+)\.(.+)", hook):
        layer = int(found[1])
        if found[2] in ("hook_resid_pre", "hook_in"):
            return f"r{layer - 1}" if layer else "input"
        if kind := (_HOOKS | _ALIASES).get(found[2]):
            return f"{kind if rescales else kind.removesuffix('o')}{layer}"
    raise InputError(
        f"An SAE of {hook!r} cannot be attached. Use those of the embedding, the residual stream, the heads' outputs "
        "(hook_z), or the output of attention or an MLP. If it is one of those, give a mapping, such as {'r3': sae}."
    )


def hook_of_site(site: str) -> str:
    kind = site.rstrip("0123456789")
    hook = {value: name for name, value in _HOOKS.items()}.get(kind)
    return f"blocks.{site[len(kind) :]}.{hook}" if hook else "blocks.0.hook_resid_pre"
