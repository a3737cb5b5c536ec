"""Named stretches of a prompt. In a conversation, offsets run through its messages' texts, with one between each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from .task import Messages, Span

_BETWEEN = "\0"
_OPENS, _CLOSES = "\U0010fffc", "\U0010fffd"
"""Private characters, which show where a chat template puts a span."""


def flat_text(prompt: str | Messages) -> str:
    return prompt if isinstance(prompt, str) else _BETWEEN.join(text for _, text in prompt)


def crosses_messages(prompt: str | Messages, start: int, end: int) -> bool:
    return not isinstance(prompt, str) and _BETWEEN in flat_text(prompt)[start:end]


def with_texts(
    prompt: str | Messages, spans: Sequence[Span], texts: Sequence[str]
) -> tuple[str | Messages, tuple[Span, ...]]:
    """The prompt with each span's text replaced, and where the spans then are. They are in order, and apart."""
    old, new, done, moved = flat_text(prompt), "", 0, []
    for (name, start, end), text in zip(spans, texts, strict=True):
        new += old[done:start] + text
        moved.append((name, len(new) - len(text), len(new)))
        done = end
    new += old[done:]
    if isinstance(prompt, str):
        return new, tuple(moved)
    return tuple(zip((role for role, _ in prompt), new.split(_BETWEEN), strict=True)), tuple(moved)


def in_order(spans: Sequence[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: span[1])


def counterparts(clean: str | Messages, spans: Sequence[Span], corrupted: str | Messages) -> list[Span]:
    """The spans' places in the corrupted prompt, if it has the text around them. They are in order."""
    own, other = flat_text(clean), flat_text(corrupted)
    before, after = own[: spans[0][1]], own[spans[-1][2] :]
    if not (other.startswith(before) and other.endswith(after)):
        return []
    found, start, last = [], len(before), len(other) - len(after)
    for (name, _, end), (_, next_start, _) in pairwise(spans):
        if (stop := other.find(own[end:next_start], start + 1, last)) < 0:
            return []
        found.append((name, start, stop))
        start = stop + next_start - end
    return [*found, (spans[-1][0], start, last)] if start < last else []


def as_rendered(
    prompt: str | Messages, spans: Sequence[Span], render: Callable[[str | Messages], str]
) -> list[Span] | None:
    """Where the spans are in the text that `render` makes of the prompt. None if it drops or repeats one."""
    found, text = [], flat_text(prompt)
    for name, start, end in spans:
        marked = render(with_texts(prompt, [(name, start, end)], [_OPENS + text[start:end] + _CLOSES])[0])
        if (marked.count(_OPENS), marked.count(_CLOSES)) != (1, 1):
            return None
        found.append((name, marked.index(_OPENS), marked.index(_CLOSES) - 1))
    return found
