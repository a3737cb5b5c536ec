"""Tokens as people read them."""

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from circuit_plugin.tasks.tokens import encode_text, joined, show

import tiny

TEXT = "Mary 中文 🙂\né \ufffd"


@pytest.fixture(params=["as GPT-2", "as Llama 2"])
def tokenizer(request):
    if request.param == "as GPT-2":
        return tiny.tokenizer()
    pieces = ["a", " ", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def test_joined_tokens_spell_the_text_and_cover_every_token(tokenizer):
    ids = encode_text(tokenizer, TEXT)
    texts, firsts, ends = zip(*joined(tokenizer, ids), strict=True)
    assert "".join(texts) == TEXT and len(texts) < len(ids)
    assert (*firsts, len(ids)) == (0, *ends)


def test_part_of_a_character_is_shown_as_its_bytes(tokenizer):
    ids = encode_text(tokenizer, "a龘")[-3:]
    assert show(tokenizer, ids) == [r"\xe9", r"\xbe", r"\x98"]
    word = encode_text(tokenizer, "a")[0]
    assert joined(tokenizer, [ids[2], *ids[:2], word]) == [(r"\x98", 0, 1), (r"\xe9\xbe", 1, 3), ("a", 3, 4)]
