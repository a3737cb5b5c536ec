"""Groups of nodes and receivers, as users name them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..errors import InputError, choose

if TYPE_CHECKING:
    from .graph import Graph


def listed(names: str | Iterable[str], kind: str) -> list[str]:
    """One name stands for a list of it."""
    if not isinstance(names, Iterable) or not (names := [names] if isinstance(names, str) else list(names)):
        raise InputError(f"No {kind} is named. Give a list of names, such as ['a9.h9', 'm3'].")
    return names


def node_numbers(graph: Graph, names: str | Iterable[str]) -> list[int]:
    places = {name: number for number, name in enumerate(graph.senders)}
    return list(dict.fromkeys(places[choose("node", name, places)] for name in listed(names, "node")))


def input_numbers(graph: Graph, names: str | Iterable[str]) -> list[int]:
    """A name is a receiver's, or a node's for all its inputs. A head's `<k>` or `<v>` may be one that it shares."""
    numbers = []
    for name in listed(names, "receiver"):
        node, bracket, port = str(name).partition("<")
        own = graph.inputs_of(graph.senders.index(node)) if node in graph.senders else []
        matching = [number for number in own if graph.receivers[number].endswith(bracket + port)]
        numbers += matching or [graph.receivers.index(choose("receiver", name, graph.receivers))]
    return sorted(set(numbers))


def short(name: str) -> str:
    """As papers write it: 9.9 for a9.h9, and MLP 3 for m3."""
    return name[1:].replace(".h", ".") if ".h" in name else f"MLP {name[1:]}" if name[0] == "m" else name
