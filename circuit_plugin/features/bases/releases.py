"""Which SAEs of a published release to download. Their ids are all that is known of them beforehand."""

from __future__ import annotations

import re
from collections import defaultdict

from ...errors import InputError, listing

_LAYER = re.compile(r"(?:blocks\.|layers?[_.]?|^l)([0-9]+)")
_WIDTH = re.compile(r"width_([0-9]+)([km]?)")
_SIZES = {"": 1, "k": 1e3, "m": 1e6}


def choose_ids(release: str, ids: list[str], layers: set[int] | None) -> list[str]:
    """One SAE for each place in these layers. Of several, the narrowest, at what the release calls medium sparsity."""
    rivals = defaultdict(list)
    for name in ids:
        layer = int(found[1]) if (found := _LAYER.search(name)) else None
        if layers is None or layer in layers:
            hook = re.search(r"hook_(?:resid_(?:pre|mid|post)|[a-z]+_(?:in|out)|z)", name)
            rivals[(name.partition("/")[0] if layer is None else layer), hook and hook[0]].append(name)
    if not rivals:
        raise InputError(f"{release} has no SAE for layer {listing(sorted(layers or ()))}. It has {listing(ids, 6)}.")
    return [_usual(release, names) for names in rivals.values()]


def _usual(release: str, names: list[str]) -> str:
    def width(name: str) -> float:
        return int(found[1]) * _SIZES[found[2]] if (found := _WIDTH.search(name)) else 0

    narrowest = [name for name in names if width(name) == min(map(width, names))]
    usual = [name for name in narrowest if name.endswith("_medium")] or narrowest
    if len(usual) > 1:
        raise InputError(f"{release} has several SAEs for one place. Choose with ids= (--id), from: {listing(usual)}.")
    return usual[0]
