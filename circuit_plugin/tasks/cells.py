"""Read one record's cells as prompts, answers and spans. A `ValueError` says why a row cannot be used."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from ..errors import InputError
from .spans import crosses_messages, flat_text
from .task import Messages

_UNRENDERED = ("tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking")
"""Fields of a message that templates print, and that a pair does not hold."""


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
        if isinstance(value, str) and value.rstrip().endswith("]"):
            raise ValueError("the prompt looks like a list of messages, but is neither JSON nor Python")
    if isinstance(value, list | tuple):
        if not all(isinstance(part, Mapping) and {"role", "content"} <= set(part) for part in value):
            raise ValueError("a prompt must be text, or a list of messages with `role` and `content`")
        messages = tuple((_role(message), _content(message)) for message in value)
        if messages and messages[-1][0].lower() in ("model", "gpt", "bot", "ai"):
            raise ValueError(f"the last message's role is {messages[-1][0]!r}; for a prefill, call it 'assistant'")
        return messages
    return None if value is None or not str(value).strip() else as_text(value)


def _role(message: Mapping[str, Any]) -> str:
    role = str(message["role"])
    return role.strip().lower() if role.strip().lower() in ("system", "user", "assistant") else role


def _content(message: Mapping[str, Any]) -> str:
    """A message's text, which may be given in parts."""
    if unrendered := [name for name in _UNRENDERED if message.get(name) is not None and len(message[name])]:
        raise ValueError(f"a message has `{unrendered[0]}`; apply the chat template yourself, and give its text")
    content = message["content"]
    content = content.tolist() if hasattr(content, "tolist") else content
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str | Real):
            raise ValueError(f"a message holds {str(part)[:60]}, which is not text")
        texts.append(as_text(text))
    return "".join(texts)


def as_text(value: Any) -> str:
    # A data frame turns a column of whole numbers with a gap into floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_literal(value: Any) -> Any:
    """A list or dict that was written into a text cell; any other value as it is."""
    if isinstance(value, str) and re.fullmatch(r"\s*(\[.+\]|\{.+\})\s*", value, re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                pass
    return value


def as_answers(value: Any, ids: bool = False, listed: bool = False, typed: bool = True) -> tuple[str | int, ...]:
    """`listed` is for a column that is named for lists, and `typed` for a source that can hold real ones."""
    if isinstance(value, str):
        value = as_literal(value) if ids else _text_or_list(value, listed, typed)
    if ids and isinstance(value, str) and "[" in value:
        raise ValueError(f"the answer {value!r} looks like a list, but not of token ids")
    members = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(member, str | Real) for member in members):
        raise ValueError(f"the answer {value!r} is neither text nor a list of texts")
    return tuple(dict.fromkeys(as_number(member, "token id") if ids else as_text(member) for member in members))


def _text_or_list(text: str, listed: bool, typed: bool) -> Any:
    """Brackets alone do not make a list: "[1]" is a citation, and '["key"]' may be code."""
    members = as_literal(text)
    if isinstance(members, list):
        quoted = all(isinstance(member, str) for member in members)
        if listed or (quoted and (not typed or all(member.startswith(" ") for member in members))):
            return members
    else:
        quoted = False
    several = re.fullmatch(r"\[.+,.+\]\s*", text)
    if several and (quoted or listed or not typed):
        raise ValueError(
            f"the answer {text!r} looks like a list; for several answers, give a list with quotes round each "
            f"member, and for this very text, give {json.dumps([text], ensure_ascii=False)}"
        )
    return text


def as_number(value: Any, what: str) -> int:
    if isinstance(value, Integral):
        return int(value)
    if not re.fullmatch(r"\s*\d+(\.0*)?\s*", str(value)):
        raise ValueError(f"{value!r} is not a {what}")
    return int(float(value))


def as_span(prompt: str | Messages, name: str, where: Any) -> tuple[str, int, int]:
    whole, prompt = prompt, flat_text(prompt)
    if isinstance(where, list | tuple):
        start, end = where
        if not 0 <= start < end <= len(prompt) or crosses_messages(whole, start, end):
            raise ValueError(f"span {name!r} is at {where}, outside the prompt or its message")
        return name, int(start), int(end)
    text = re.escape(as_text(where).strip())
    found = list(re.finditer(rf"(?<!\w){text}(?!\w)", prompt)) or list(re.finditer(text, prompt))
    if len(found) != 1:
        raise ValueError(
            f"span {name!r} ({where!r}) is in the prompt {len(found)} times; give [first character, end] in `spans`"
        )
    return name, *found[0].span()
