"""Time and memory on an accelerator, on random weights of real shapes. Nothing is downloaded.

F is here one plain forward pass over all the clean prompts in a single batch, in the model's own type: smaller
batches would leave the device idle, and flatter every ratio.
"""

from __future__ import annotations

import copy
import gc
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import circuit_plugin as cp
from circuit_plugin.errors import choose

from .measure import Figures, timed

_LLAMA = {"model_type": "llama", "max_position_embeddings": 4096}
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "llama-3-8b": _LLAMA
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    "codellama-13b": _LLAMA
    | {"num_hidden_layers": 40, "num_attention_heads": 40, "num_key_value_heads": 40}
    | {"hidden_size": 5120, "intermediate_size": 13824, "vocab_size": 32016},
}
PAIRS, TOKENS, EDGES = 128, 32, 1000
WORDS = [f"w{number}" for number in range(1000)]
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08}
"""The most by which a result on the device may differ from the CPU's in float32, as a share of its norm."""


def gpu(*shapes: str) -> Figures:
    """Each shape in bfloat16: its agreement with the CPU at two layers, then its times and peaks at full size."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise cp.InputError("The gpu benchmark needs an accelerator, and torch finds none.")
    figures: Figures = {"torch": torch.__version__, "transformers": transformers.__version__}
    for shape in shapes or SHAPES:
        settings = SHAPES[choose("shape", shape, SHAPES)]
        figures[shape] = {"error": errors(settings, device)} | costs(settings, device)
    return figures


def errors(settings: dict[str, Any], device: torch.device) -> Figures:
    """How far the device's scores and KL are from the CPU's. Raises if that is further than rounding explains."""
    module, task = random_module(settings | {"num_hidden_layers": 2}, device), random_task(8, 12)
    on_cpu = cp.load(copy.deepcopy(module).cpu().float(), tokenizer=word_tokenizer())
    ranking = cp.discover(on_cpu, task, "eap")
    circuit = ranking.top(len(ranking) // 2)
    expected = {"eap": ranking.scores, "kl": cp.evaluate(on_cpu, task, circuit).pair_kl}
    figures = {}
    for dtype, tolerance in TOLERANCES.items():
        model = cp.load(copy.deepcopy(module).to(dtype), tokenizer=word_tokenizer())
        found = {"eap": cp.discover(model, task, "eap").scores, "kl": cp.evaluate(model, task, circuit).pair_kl}
        for name, values in found.items():
            error = float(np.linalg.norm(values - expected[name]) / np.linalg.norm(expected[name]))
            if not error <= tolerance:
                raise RuntimeError(f"In {dtype} on {device}, {name} differs from the CPU's by {error:.2g} of its norm.")
            figures[f"{name}_{str(dtype).removeprefix('torch.')}"] = error
    return figures


def costs(settings: dict[str, Any], device: torch.device) -> Figures:
    model, task = cp.load(random_module(settings, device), tokenizer=word_tokenizer()), random_task(PAIRS, TOKENS)
    ids = torch.tensor([model.tokenizer(pair.clean).input_ids for pair in task], device=device)

    def forward() -> None:
        with torch.no_grad():
            model.module(ids, logits_to_keep=1, use_cache=False).logits[0, 0, 0].item()

    forward_seconds = statistics.median(timed(forward)[0] for _ in range(7))

    def cost(work: Callable[[], object], repeats: int) -> Figures:
        gc.collect()
        torch.accelerator.reset_peak_memory_stats()
        seconds = statistics.median(timed(work)[0] for _ in range(repeats))
        return {
            "seconds": seconds,
            "F": seconds / forward_seconds,
            "peak_GB": torch.accelerator.max_memory_allocated() / 1e9,
        }

    discover = partial(cp.discover, model, task)
    circuit = discover("eap").fill(EDGES)
    figures: Figures = {"edges": len(model.graph), "F_seconds": forward_seconds}
    figures["eap"] = cost(partial(discover, "eap"), 3)
    figures["eap-ig"] = cost(partial(discover, "eap-ig"), 1)
    figures["evaluate"] = cost(partial(cp.evaluate, model, task, circuit), 3)
    figures["learned"] = cost(partial(discover, "learned", edges=EDGES, effort=0.1), 1)
    # Two runs of different lengths, so that what a run does only once cancels.
    prune = partial(discover, "edge-pruning", edges=len(model.graph))
    short, long = (cost(partial(prune, steps=steps), 1) for steps in (2, 8))
    step = {name: (long[name] - short[name]) / 6 for name in ("seconds", "F")}
    return figures | {"edge-pruning step": step | {"peak_GB": long["peak_GB"]}}


def random_module(settings: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def word_tokenizer() -> Any:
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=WORDS[0])


def random_task(pairs: int, tokens: int) -> cp.Task:
    """A pair differs in its first token, so the engine can skip none."""
    rng, rows = random.Random(0), []
    for _ in range(pairs):
        first, other, answer, wrong, *rest = rng.sample(WORDS[1:], tokens + 3)
        prompts = {"clean": " ".join([first, *rest]), "corrupted": " ".join([other, *rest])}
        rows.append(prompts | {"answer": f" {answer}", "wrong_answer": f" {wrong}"})
    return cp.load_task(rows)
