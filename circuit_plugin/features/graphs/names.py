"""Names of a graph's nodes: `input@0`, `m0.f2@1`, `m3.n120@4`, `m0.error@1`, `logit.42` and `logit.42-17`."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...errors import InputError

_NAME = re.compile(
    r"(?:(input)|m([0-9]{1,4})\.(?:error|[fn]([0-9]{1,9})))(?:@([0-9]{1,6}))?|logit\.([0-9]+)(?:-[0-9]+)?"
)


class GraphNode(NamedTuple):
    kind: str
    """One of input, feature (a neuron too), error and logit."""
    layer: int | None
    number: int | None
    """A feature's, or a logit's token."""
    position: int | None


def parse(name: str) -> GraphNode:
    if not (found := _NAME.fullmatch(str(name))):
        raise InputError(f"{name!r} is no node or group. Write a node as m3.n120@4, or as m3.n120 for every position.")
    layer, feature, position, token = (None if text is None else int(text) for text in found.groups()[1:])
    kind = "input" if found[1] else "logit" if found[5] else "feature" if found[3] else "error"
    return GraphNode(kind, layer, token if found[5] else feature, position)
