"""Which corrupted position each clean one takes its ablated values from, where their prompts differ in length.

Shared tokens go together, and so do a named span and its counterpart. In a stretch that differs, and within such a
span, last goes with last and first with first. The shared prefix keeps its positions, and the two prompts' last
tokens always go together.
"""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import takewhile

type Stretches = tuple[range, range]
"""Some clean positions, and the corrupted ones that they stand for."""


def align(clean: list[int], corrupted: list[int], spans: Sequence[Stretches] = ()) -> list[int]:
    """A corrupted position for each clean one."""
    stretches, done = [], (0, 0)
    for own, other in sorted(spans, key=lambda span: span[0].start):
        if own and other and own.start >= done[0] and other.start >= done[1]:
            stretches += [*_matched(clean, corrupted, range(done[0], own.start), range(done[1], other.start))]
            stretches.append((own, other))
            done = own.stop, other.stop
    stretches += _matched(clean, corrupted, range(done[0], len(clean)), range(done[1], len(corrupted)))
    aligned = [position for own, other in stretches for position in _spread(len(own), other, len(corrupted))]
    shared = shared_start(clean, corrupted)
    aligned[:shared] = range(shared)
    aligned[-1] = len(corrupted) - 1
    return aligned


def shared_start(*sequences: list[int]) -> int:
    """How many tokens they all start with."""
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False)))


def _matched(clean: list[int], corrupted: list[int], own: range, other: range) -> list[Stretches]:
    """Cut two stretches into pieces that are the same, and pieces that differ."""
    first, second = clean[own.start : own.stop], corrupted[other.start : other.stop]
    start = shared_start(first, second)
    end = shared_start(first[start:][::-1], second[start:][::-1])
    middles = [slice(start, len(tokens) - end) for tokens in (first, second)]
    own_middle, other_middle = own[middles[0]], other[middles[1]]
    pieces = SequenceMatcher(None, first[middles[0]], second[middles[1]]).get_opcodes()
    return [
        (own[:start], other[:start]),
        *((own_middle[a:b], other_middle[c:d]) for _, a, b, c, d in pieces),
        (own[len(own) - end :], other[len(other) - end :]),
    ]


def _spread(count: int, other: range, length: int) -> list[int]:
    """Positions in `other` for a stretch of `count` tokens. `length` is that of the corrupted prompt."""
    if not other:
        # The token before stands in, unless that is the first one, whose activations are unlike any other's.
        return [min(max(1, other.start - 1), length - 1)] * count
    before_last = other[:-1] or other
    return [before_last[min(index, len(before_last) - 1)] for index in range(count - 1)] + [other[-1]] * bool(count)
