"""The token at which answers are compared with wrong answers."""

from __future__ import annotations

type Spellings = list[list[int]]
"""Each answer's tokens."""


def deciding_tokens(right: Spellings, wrong: Spellings) -> tuple[list[int], list[int], list[int]] | None:
    """Tokens to append to the prompt, and then the right and the wrong next tokens. None if no token decides.

    A token that starts both a right and a wrong answer decides nothing, and is left out. If either side then has
    none, such a token joins the prompt, and the answers that start with it are compared on their next one.
    """
    appended: list[int] = []
    while True:
        firsts = [dict.fromkeys(ids[0] for ids in side if ids) for side in (right, wrong)]
        shared = [token for token in firsts[0] if token in firsts[1]]
        own_right, own_wrong = ([token for token in side if token not in shared] for side in firsts)
        if own_right and own_wrong:
            return appended, own_right, own_wrong
        if not shared:
            return None
        appended.append(shared[0])
        right, wrong = ([ids[1:] for ids in side if ids[:1] == shared[:1]] for side in (right, wrong))
