"""Positions in edges that were written by hand, before any task says which there are."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import InputError

if TYPE_CHECKING:
    from .graph import Graph

KINDS = ("token", "span", "span[-1]")
AS_NAMED = "as named"
"""What such a circuit has as `provenance["positions"]`."""
MOST_TOKENS = 4096


def parts(span: str) -> tuple[str, str]:
    """What a named span is under the positions "span[-1]": all but its last token, and that token."""
    return f"{span}[:-1]", f"{span}[-1]"


def with_named_positions(graph: Graph, edges: list[str]) -> tuple[Graph, list[str]]:
    """A graph that has the positions that these edges name, if it has none of its own, and the edges on it."""
    named = list(dict.fromkeys(str(edge).partition("@")[2] for edge in edges))
    if graph.spans or not any(named):
        return graph, placed_on(graph, edges)
    if not all(named):
        raise InputError("Some of the edges have a position after an @, and some have none. Give each one.")
    if all(name.isdecimal() for name in named):
        if (last := max(map(int, named))) >= MOST_TOKENS:
            raise InputError(f"There is no position {last}: a prompt has at most {MOST_TOKENS:,} tokens.")
        return replace(graph, positions="token", spans=tuple(map(str, range(last + 1)))), edges
    divided = {name.removesuffix("[:-1]").removesuffix("[-1]") for name in named if name.endswith("-1]")}
    spans = [part for name in named for part in (parts(name) if name in divided else [name]) if part != "last"]
    graph = replace(graph, positions="span[-1]" if divided else "span", spans=(*dict.fromkeys(spans), "last"))
    return graph, placed_on(graph, edges)


def placed_on(graph: Graph, edges: list[str]) -> list[str]:
    """With each edge at a span that this graph divides given once for each part."""
    placed = []
    for name in edges:
        edge, _, span = str(name).partition("@")
        is_divided = span not in graph.spans and parts(span)[1] in graph.spans
        placed += [f"{edge}@{part}" for part in parts(span)] if is_divided else [name]
    return placed
