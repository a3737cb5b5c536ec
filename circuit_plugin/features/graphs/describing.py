"""What a graph's features mean: the tokens that they promote, and passages where they fire."""

from __future__ import annotations

from collections import defaultdict
from itertools import batched, groupby
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import torch

from ...progress import progress
from ...tasks.tokens import show
from ..circuits.reading import PASSAGE_TOKENS, best_passages, promoted_tokens
from ..texts import load_texts, sample_passages
from .coders import Features
from .intervening import Changing, engine_for
from .names import parse

if TYPE_CHECKING:
    from ...engine.network import Network
    from .coders import Coder

MOST_TOKENS, TOKENS_AT_ONCE, PASSAGES = 20_000, 512, 4


def cards(graph: Any, names: list[str], texts: Any) -> dict[str, dict[str, Any]]:
    """By the feature's name without its position, as `Card`'s fields."""
    by_layer = defaultdict[int, dict[int, str]](dict)
    for name in names:
        node = parse(name)
        by_layer[node.layer or 0][node.number or 0] = name.partition("@")[0]
    found = {}
    with engine_for(graph) as (net, coder):
        sampled = [] if texts is None else sample_passages(graph.model, load_texts(texts), PASSAGE_TOKENS, MOST_TOKENS)
        prompts = sorted(map(list, dict.fromkeys(map(tuple, sampled))), key=len)
        peaks = _peaks(net, coder, prompts, by_layer)
        for index, own in by_layer.items():
            layer = net.layers[index]
            directions = coder.decoders(layer, torch.tensor(list(own))).sum(1)
            directions = layer.added(layer.mlp, directions) if coder.writes_own_output else directions
            source = coder.transcoders.links.get(index) if isinstance(coder, Features) else None
            for (feature, name), tokens in zip(own.items(), promoted_tokens(net, directions).tolist(), strict=True):
                found[name] = {
                    "label": None,
                    "promotes": show(graph.model.tokenizer, tokens),
                    "passages": best_passages(graph.model, prompts, sorted(peaks[name], reverse=True)[: 4 * PASSAGES])[
                        :PASSAGES
                    ],
                    "link": source and f"https://www.neuronpedia.org/{quote(source)}/{feature}",
                }
    return found


def _peaks(
    net: Network, coder: Coder, prompts: list[list[int]], by_layer: dict[int, dict[int, str]]
) -> dict[str, list[list[float]]]:
    """For each feature and prompt: its highest activation after the first token, the prompt's number, and where."""
    peaks = defaultdict[str, list[list[float]]](list)
    with progress("Reading features", len(prompts)) as advance:
        for length, alike in groupby(range(len(prompts)), lambda number: len(prompts[number])):
            for numbers in batched(alike if length > 1 else (), max(1, TOKENS_AT_ONCE // length)):
                (walk := Changing(net, coder, [prompts[number] for number in numbers], [])).run()
                for layer, own in by_layer.items():
                    values = coder.encode(net.layers[layer], walk.mlp_inputs[layer])[1][:, list(own)]
                    best, places = values.unflatten(0, (len(numbers), -1))[:, 1:].max(1)
                    for name, sizes, where in zip(own.values(), best.T.tolist(), (places.T + 1).tolist(), strict=True):
                        peaks[name] += map(list, zip(sizes, numbers, where, strict=True))
                advance(len(numbers))
    return peaks
