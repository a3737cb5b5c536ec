"""Text as tokens, and tokens as text."""

from __future__ import annotations

import codecs
import re
from typing import Any

# Byte-level vocabularies spell a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def encode_text(tokenizer: Any, text: str | list[str]) -> list[Any]:
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def continuation(tokenizer: Any, prompt: str, answer: str) -> list[int]:
    """The tokens that `answer` adds to `prompt`, which keeps its own."""
    # Where the two would merge into one token, the answer is tokenised after a neutral ending.
    for context in (prompt, "a" if answer.startswith(" ") else "a\n"):
        before, both = encode_text(tokenizer, context), encode_text(tokenizer, context + answer)
        if before and len(both) > len(before) and both[: len(before)] == before:
            return both[len(before) :]
    return encode_text(tokenizer, answer)


def show(tokenizer: Any, ids: list[int]) -> list[str]:
    r"""Each token's text. Bytes that are only part of a character are escaped, as in \xe4."""
    return [piece.decode(errors="backslashreplace") for piece in _token_bytes(tokenizer, ids)]


def joined(tokenizer: Any, ids: list[int]) -> list[tuple[str, int, int]]:
    """As `show`, with the tokens that share a character put together: (text, first token, end token)."""
    groups: list[tuple[bytes, int, int]] = []
    for index, piece in enumerate(_token_bytes(tokenizer, ids)):
        if groups and b"\x80" <= piece[:1] < b"\xc0" and _ends_inside_a_character(groups[-1][0]):
            groups[-1] = (groups[-1][0] + piece, groups[-1][1], index + 1)
        else:
            groups.append((piece, index, index + 1))
    return [(piece.decode(errors="backslashreplace"), first, end) for piece, first, end in groups]


def _ends_inside_a_character(piece: bytes) -> bool:
    return codecs.utf_8_decode(piece, "ignore", False)[1] < len(piece)


def _token_bytes(tokenizer: Any, ids: list[int]) -> list[bytes]:
    """Each token in UTF-8, with the leading space that some tokenizers drop from a lone token."""
    anchor = encode_text(tokenizer, "a")
    start = len(tokenizer.decode(anchor))

    def of(token: int) -> bytes:
        text = tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False)[start:]
        if text and "\ufffd" not in text:
            return text.encode()
        # Decoding has lost the bytes. A vocabulary spells them as <0xE4>, or with one letter for each.
        spelt = tokenizer.convert_ids_to_tokens(int(token)) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", spelt):
            return bytes.fromhex(spelt[3:5])
        return bytes(map(_BYTE_OF.__getitem__, spelt)) if text and set(spelt) <= _BYTE_OF.keys() else text.encode()

    return [of(token) for token in ids]
