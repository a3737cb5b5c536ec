"""Tokenising answers in the context of their prompts."""

from __future__ import annotations

import re
from typing import Any

# A prompt that ends like this is followed by a space: a word of a script that uses spaces, closing
# punctuation, or a symbol that itself stands after a space, as in "3 + 4 =".
_BEFORE_SPACE = re.compile(r"""([^\W\u0e00-\u0eff\u2e80-\u9fff]|[.,:;!?)\]%]|\S["'”’]| [=+*/<>→-]+)\Z""")
_NEW_WORD = re.compile(r"""[-−+$€£¥#@"“(\[]?\w""")


def encode_text(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def continues_number(prompt: str, digits: str) -> bool:
    """As in "the year 17" + "52", "3." + "14" and "1," + "000", but not in "1 2 3" + "4" or "1, 2," + "3"."""
    if re.search(r"\d,? +\d+,?\Z", prompt):
        return False
    return bool(re.search(r"\d\.?\Z", prompt) or (re.search(r"\d,\Z", prompt) and re.match(r"\d{3}\b", digits)))


def needs_space(prompt: str, answer: str) -> bool:
    """Whether `answer`, written without a leading space, is a new word after `prompt`."""
    if not _NEW_WORD.match(answer) or (answer[0].isdigit() and continues_number(prompt, answer)):
        return False
    return bool(_BEFORE_SPACE.search(prompt[-8:]))


def continuation(tokenizer: Any, prompt: str, answer: str) -> list[int]:
    """The tokens that `answer` adds to `prompt`, which keeps its own."""
    # Where the two would merge into one token, the answer is tokenised after a neutral ending.
    for context in (prompt, "a" if answer.startswith(" ") else "a\n"):
        before, both = encode_text(tokenizer, context), encode_text(tokenizer, context + answer)
        if before and len(both) > len(before) and both[: len(before)] == before:
            return both[len(before) :]
    return encode_text(tokenizer, answer)


def show(tokenizer: Any, ids: list[int]) -> list[str]:
    """Each token's text, with the leading space that some tokenizers drop from a lone token."""
    anchor = encode_text(tokenizer, "a")
    start = len(tokenizer.decode(anchor))
    return [tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False)[start:] for token in ids]
