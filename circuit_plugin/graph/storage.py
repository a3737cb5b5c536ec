"""The header that every stored ranking and circuit carries: what it is, its version, and what made it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import InputError, NewerFormatError
from ..files import PathLike, as_path
from .graph import Graph
from .provenance import Provenance

FORMAT_VERSION = 1


def has_signed_scores(provenance: Provenance) -> bool:
    """Whether scores are effects on the metric. A mask has no sign, and other tools do not say what theirs means."""
    return provenance.get("method") in ("eap", "eap-ig", "relp", "gim", "exact") and provenance.get("scores") != "ranks"


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"circuit-plugin/{kind}", "format_version": FORMAT_VERSION}


def header(kind: str, graph: Graph, provenance: Provenance) -> dict[str, Any]:
    return {**stamp(kind), "graph": graph.to_dict(), "provenance": provenance}


def check_format(kind: str, stored: dict[str, Any]) -> None:
    if stored["format"] != f"circuit-plugin/{kind}":
        raise ValueError(f"it holds a {stored['format']}")
    if stored["format_version"] > FORMAT_VERSION:
        raise NewerFormatError(f"Its format version is {stored['format_version']}. Upgrade circuit-plugin.")


def read_header(kind: str, stored: dict[str, Any]) -> tuple[Graph, Provenance]:
    check_format(kind, stored)
    return Graph(**stored["graph"]), stored["provenance"]


@contextmanager
def reading(kind: str, path: PathLike, damaged: type[InputError] = InputError) -> Iterator[None]:
    """Turn whatever goes wrong while reading a stored file into one message that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise damaged(f"Cannot read {path} ({cause}). Give a {kind} saved by circuit-plugin.") from error


def stored_kind(path: PathLike) -> str | None:
    """What one of our JSON files holds, which it says first. None for any other file."""
    with reading("result", path), as_path(path).open("rb") as file:
        found = re.match(rb'\s*\{\s*"format": "circuit-plugin/([\w-]+)"', file.read(100))
    return found[1].decode() if found else None
