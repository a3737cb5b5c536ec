"""A graph's prompt as tokens, and the logits that it explains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...errors import InputError
from ...tasks.chat import ChatTemplate, ChatTemplateError
from ...tasks.tokens import continuation, encode_text, show
from ..texts import start_token

if TYPE_CHECKING:
    from ...plugin.model import Model

MOST_TOKENS, MOST_LOGITS, ENOUGH_PROBABILITY, FAR_LIKELIER = 1024, 10, 0.95, 20


def prompt_ids(model: Model, prompt: Any, nodes: int) -> list[int]:
    """With a special token first, whose position has no features. `nodes` is the most features that the graph has."""
    tokenizer, config = model.tokenizer, model.module.config.get_text_config()
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str):
        ids = encode_text(tokenizer, prompt)
    elif isinstance(prompt, Sequence) and all(isinstance(token, Integral) for token in prompt):
        ids = list(map(int, prompt))
    elif isinstance(prompt, Sequence) and all(isinstance(x, Mapping) and {"role", "content"} <= set(x) for x in prompt):
        try:
            ids = encode_text(
                tokenizer, ChatTemplate(tokenizer, {}).render(tuple((x["role"], x["content"]) for x in prompt))
            )
        except ChatTemplateError as error:
            raise InputError(f"Cannot use these messages: {error}.") from error
    else:
        raise InputError("The prompt must be text, a list of token ids, or messages with a role and content.")
    if wrong := [token for token in ids if not 0 <= token < config.vocab_size]:
        raise InputError(f"{model.name} has no token {wrong[0]}. Its ids run from 0 to {config.vocab_size - 1:,}.")
    special = {*tokenizer.all_special_ids, *(token for token, x in tokenizer.added_tokens_decoder.items() if x.special)}
    if not special.intersection(ids[:1]) and (first := start_token(model)) is not None:
        ids = [first, *ids]
    if len(ids) < 2:
        raise InputError("The prompt is empty. Give at least one token after the first.")
    if len(ids) > (limit := min(MOST_TOKENS, getattr(config, "max_position_embeddings", None) or MOST_TOKENS)):
        graph = model.graph
        needed = (
            8 * graph.n_layers * graph.n_heads * len(ids) ** 2 + 12 * nodes * (nodes + len(ids) * graph.n_layers) / 4
        )
        raise InputError(
            f"The prompt has {len(ids):,} tokens, and the limit is {limit:,}. Its attention patterns and edges would "
            f"need about {needed / 1e9:,.1f} GB. Shorten it."
        )
    return ids


def blank_positions(model: Model, ids: list[int]) -> int:
    """Transcoders of instruction-tuned Gemma 3 were not trained on the four tokens that open a conversation."""
    is_gemma_chat = model.module.config.model_type.startswith("gemma3") and show(model.tokenizer, ids[1:2]) == [
        "<start_of_turn>"
    ]
    return 4 if is_gemma_chat and len(ids) > 4 else 1


def chosen_logits(
    model: Model, ids: list[int], chances: Tensor, tokens: Any, against: Any
) -> dict[str, tuple[str, float]]:
    """Each logit node's label and weight, by its name."""
    tokenizer = model.tokenizer

    def token_ids(text: str) -> list[int]:
        return continuation(tokenizer, tokenizer.decode(ids[1:]), text)

    def token_of(given: Any) -> int:
        found = token_ids(given) if isinstance(given, str) and given else [given]
        if len(found) != 1:
            raise InputError(
                f"{given!r} is the {len(found)} tokens {show(tokenizer, found)}. Name one, with any leading space."
            )
        if not isinstance(found[0], Integral) or not 0 <= int(found[0]) < len(chances):
            raise InputError(f"There is no token {given!r}. Give its text, or its id.")
        spaced = token_ids(f" {given}") if isinstance(given, str) and given[0].isalnum() else []
        if len(spaced) == 1 and chances[spaced[0]] > FAR_LIKELIER * chances[found[0]]:
            raise InputError(f"{' ' + given!r} is far likelier than {given!r}. Add the space, or give id {found[0]}.")
        return int(found[0])

    if tokens is None:
        best, likeliest = chances.topk(min(MOST_LOGITS, len(chances)))
        chosen = likeliest[: 1 + int((best.cumsum(0) < ENOUGH_PROBABILITY).sum())].tolist()
    else:
        chosen = list(dict.fromkeys(map(token_of, [tokens] if isinstance(tokens, str | Integral) else tokens)))
    if not chosen or (against is not None and (tokens is None or len(chosen) > 1 or chosen[0] == token_of(against))):
        raise InputError("Give at least one token as logits. With against, give exactly one, and another than that.")
    if against is not None:
        return {
            f"logit.{chosen[0]}-{token_of(against)}": (" − ".join(show(tokenizer, [*chosen, token_of(against)])), 1.0)
        }
    # A named token may be all but impossible, and still has to weigh something.
    weights = chances[chosen].clamp(min=1e-12).tolist()
    return {
        f"logit.{x}": each for x, each in zip(chosen, zip(show(tokenizer, chosen), weights, strict=True), strict=True)
    }
