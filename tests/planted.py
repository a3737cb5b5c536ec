"""A small GPT-2 with a known circuit in its weights.

The prompt is `<s> NAME word word`, and the answer is the name. Head a0.h1 attends evenly and copies the
name to every position; m0 moves that copy to other dimensions; head a1.h2 gathers it again and writes it
where the unembedding reads. All other weights are faint noise.
"""

import csv
import random

import torch

import circuit_plugin as cp

import tiny

EDGES = {"input->a0.h1<v>", "a0.h1->m0", "m0->a1.h2<v>", "a1.h2->logits"}
NODES = {"a0.h1", "m0", "a1.h2"}
NAMES = tiny.NAMES[:8]


def model(seed):
    tokenizer = tiny.tokenizer()
    module = tiny.module(
        "gpt2", seed=seed, n_embd=80, n_inner=16, tie_word_embeddings=False, activation_function="relu"
    )
    names = [tokenizer(f" {name}").input_ids[0] for name in NAMES]
    # Four stages of 16 dimensions, each holding a name as (+1, -1) so that centring leaves it alone.
    stage = [torch.zeros(8, 80) for _ in range(4)]
    for number, code in enumerate(stage):
        code[:, 16 * number : 16 * number + 16] = torch.cat([torch.eye(8), -torch.eye(8)], 1)
    first, second = module.transformer.h
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.copy_(
                torch.ones_like(weight) if "ln_" in name and "weight" in name else 0.004 * weight * (weight.dim() > 1)
            )
        # A large constant holds every norm's scale at about 1/10.
        module.transformer.wpe.weight[:, 64:] = 22 * torch.tensor([1.0, -1.0]).repeat(8)
        module.transformer.wte.weight[names] += stage[0]
        for block, head, read in [(first, 1, 0), (second, 2, 2)]:
            block.attn.c_attn.weight[:, 160 + 20 * head :][:, :8] += 5 * stage[read].T
            block.attn.c_proj.weight[20 * head :][:8] += 4 * stage[read + 1]
        first.mlp.c_fc.weight[:, :8] += 5 * stage[1].T
        first.mlp.c_proj.weight[:8] += stage[2]
        module.lm_head.weight[names] += 8 * stage[3]
    return cp.load(module, tokenizer=tokenizer)


def variant(kind, seed=0):
    """The model after a change: "noisy", "lost" (the last head is silenced), "moved" (it is now a1.h3), or "weak"."""
    changed = model(seed)
    attention = changed.module.transformer.h[1].attn
    with torch.no_grad():
        if kind == "noisy":
            for weight in changed.module.parameters():
                weight += 1e-4 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
        elif kind == "moved":
            order = [0, 1, 3, 2]
            attention.c_attn.weight.copy_(attention.c_attn.weight.view(80, 3, 4, 20)[:, :, order].flatten(1))
            attention.c_proj.weight.copy_(attention.c_proj.weight.view(4, 20, 80)[order].flatten(0, 1))
        else:
            attention.c_proj.weight[40:60] *= {"lost": 0, "weak": 0.3}[kind]
    return changed


def save(model, folder, **options):
    model.module.save_pretrained(folder, **options)
    model.tokenizer.save_pretrained(folder)


def write_pairs(path, count=24, seed=0, more=()):
    rows = [[pair.clean, pair.corrupted, *pair.answer, *pair.wrong_answer] for pair in task(count, seed)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["clean", "corrupted", "answer", "wrong_answer"], *rows, *more])


def task(count, seed):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        (a, b), rest = rng.sample(NAMES, 2), " ".join(rng.choices(tiny.WORDS, k=2))
        rows.append({"clean": f" {a} {rest}", "corrupted": f" {b} {rest}", "answer": f" {a}", "wrong_answer": f" {b}"})
    return cp.load_task(rows)
