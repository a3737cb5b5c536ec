"""Patch maps beside TransformerLens's, and what `explain` finds in real models."""

import random
from functools import partial

import numpy as np
import torch

import circuit_plugin as cp
from circuit_plugin.explaining.roles import RULES
from circuit_plugin.runner.experiment import Experiment

from .measure import GPT2, SMOLLM, Figures, forward_seconds, reference_pairs, timed

MOVERS = ["a9.h9", "a9.h6", "a10.h0"]
PUBLISHED_BACKUPS = ["a9.h0", "a9.h7", "a10.h1", "a10.h2", "a10.h6", "a10.h10", "a11.h2", "a11.h9"]


def patch_map(pairs: str = "128") -> Figures:
    """GPT-2's 144 heads, on the reference pairs. The `saes` extra brings TransformerLens."""
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    model, task = cp.load(GPT2), reference_pairs()[0][: int(pairs)]
    forward = forward_seconds(model, task)
    seconds, ours = timed(partial(cp.patch_map, model, task))
    examples, bridge = Experiment(model, task).examples, TransformerBridge.boot_transformers(GPT2, device="cpu")
    clean, corrupted = (torch.tensor([example[side] for example in examples]) for side in ("clean", "corrupted"))  # type: ignore[literal-required]
    answers = torch.tensor([example["answers"][0] + example["wrong_answers"][0] for example in examples])

    def logit_diff(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, answers).diff().mean()

    def theirs() -> np.ndarray:
        _, cache = bridge.run_with_cache(corrupted, names_filter=lambda name: name.endswith("hook_z"))
        patched = patching.get_act_patch_attn_head_out_all_pos(bridge, clean, cache, logit_diff)
        return (logit_diff(bridge(clean)) - patched).numpy()

    with torch.no_grad():
        their_seconds, expected = timed(theirs)
    figures = {"F": seconds / forward, "transformer_lens_F": their_seconds / forward}
    difference = float(np.abs(ours.effects.reshape(expected.shape) - expected).max())
    return figures | {"times_faster": their_seconds / seconds, "largest_difference": difference}


def explain() -> Figures:
    """The default method's 300 edges of GPT-2, on the reference pairs, which name no spans."""
    model, (train, test) = cp.load(GPT2), reference_pairs()
    circuit = cp.discover(model, train, edges=300).chosen()
    seconds, about = timed(partial(cp.explain, model, test, circuit))
    first = list(cp.backups(model, train, MOVERS))[:12]
    direct = sum(about[name].direct_effect for name in model.graph.senders)
    return {
        "F": seconds / forward_seconds(model, test),
        "roles": {role: about.with_role(role) for role in RULES},
        "published_backups_in_top_12": len(set(first) & set(PUBLISHED_BACKUPS)),
        "direct_effects_less_gap": direct - about.data["gap"],
    }


def induction() -> Figures:
    """The heads that get the role, and the behaviour that is left without them, or without as many others."""
    figures = {}
    for name in ("EleutherAI/pythia-160m", SMOLLM):
        model = cp.load(name)
        train, test = _repeated_words(model).split()
        heads = cp.explain(model, train, cp.discover(model, train, "eap-ig").fill(300)).with_role("induction")
        rng, full = random.Random(0), cp.Circuit.full(model)
        free = [node for node in model.graph.senders if ".h" in node and node not in heads]
        others = [rng.choice([x for x in free if x.split(".")[0] == head.split(".")[0]] or free) for head in heads]
        left = [result.faithfulness for result in cp.evaluate(model, test, [full.without(heads), full.without(others)])]
        figures[name] = {"heads": heads, "left_without_them": left[0], "left_without_others": left[1]}
    return figures


def _repeated_words(model: cp.Model) -> cp.Task:
    """Ten random words, and then the first seven again. The corrupted prompt has other words in place of the ten."""
    texts = (model.tokenizer.decode(token) for token in range(1000, 12_000))
    words, rng, rows = [x for x in texts if x[:1] == " " and x[1:].isalpha() and x.isascii()], random.Random(0), []
    for _ in range(128):
        drawn = rng.sample(words, 20)
        clean, corrupted = ("".join(first + drawn[:7]) for first in (drawn[:10], drawn[10:]))
        rows.append({"clean": clean, "corrupted": corrupted, "answer": drawn[7], "wrong_answer": drawn[17]})
    return cp.load_task(rows)
