"""Read one record's cells as prompts, answers and spans. A `ValueError` says why a row cannot be used."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from ..errors import InputError
from .task import Messages


def column_key(name: object) -> str:
    """Column names are compared without regard to case, and with spaces and hyphens as underscores."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def flatten(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Cells by column key, with nested fields as `outer.inner` and None for every kind of blank."""
    cells: dict[str, Any] = {}
    for name, value in record.items():
        span = str(name).strip().lower().startswith("span:")
        key = "span:" + str(name).strip()[5:].strip() if span else prefix + column_key(name)
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping) and key != "spans":
            cells.update(flatten(value, f"{key}."))
        elif key in cells:
            raise InputError(f"Two columns are both called {key!r}. Rename or remove one.")
        elif key:
            blank = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
            cells[key] = None if blank or value in ("", []) else value
    return cells


def as_prompt(value: Any) -> str | Messages | None:
    if isinstance(value, str) and re.match(r"\s*\[\s*\{\s*.(role|content).\s*:", value):
        value = as_literal(value)
    if isinstance(value, list | tuple):
        if not all(isinstance(part, Mapping) and {"role", "content"} <= set(part) for part in value):
            raise ValueError("a prompt must be text, or a list of messages with `role` and `content`")
        return tuple((str(message["role"]), str(message["content"])) for message in value)
    return None if value is None or not str(value).strip() else as_text(value)


def as_text(value: Any) -> str:
    # A data frame turns a column of whole numbers with a gap into floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_literal(value: Any) -> Any:
    """A list or dict that was written into a text cell; any other value as it is."""
    if isinstance(value, str) and re.fullmatch(r"\s*(\[.+\]|\{.+\})\s*", value, re.DOTALL):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            pass
    return value


def as_answers(value: Any, ids: bool) -> tuple[str | int, ...]:
    value = as_literal(value)
    if isinstance(value, str) and re.fullmatch(r"\s*\[.+,.+\]\s*", value):
        raise ValueError(f"the answer {value!r} looks like a list; put quotes round each of its members")
    members = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(member, str | Real) for member in members):
        raise ValueError(f"the answer {value!r} is neither text nor a list of texts")
    return tuple(dict.fromkeys(as_number(member, "token id") if ids else as_text(member) for member in members))


def as_number(value: Any, what: str) -> int:
    if isinstance(value, Integral):
        return int(value)
    if not re.fullmatch(r"\s*\d+(\.0*)?\s*", str(value)):
        raise ValueError(f"{value!r} is not a {what}")
    return int(float(value))


def as_span(prompt: str | Messages, name: str, where: Any) -> tuple[str, int, int]:
    if not isinstance(prompt, str):
        raise ValueError("spans need a prompt that is text, not a list of messages")
    if isinstance(where, list | tuple):
        start, end = where
        if not 0 <= start < end <= len(prompt):
            raise ValueError(f"span {name!r} is at {where}, outside the prompt")
        return name, int(start), int(end)
    text = re.escape(as_text(where).strip())
    found = list(re.finditer(rf"(?<!\w){text}(?!\w)", prompt)) or list(re.finditer(text, prompt))
    if len(found) != 1:
        raise ValueError(
            f"span {name!r} ({where!r}) is in the prompt {len(found)} times; give [first character, end] in `spans`"
        )
    return name, *found[0].span()
