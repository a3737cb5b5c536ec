"""Measures work on make-believe devices, and prints the figures as JSON. It changes torch for its whole process."""

import json
from unittest.mock import patch

import numpy as np
import torch
from accelerate import dispatch_model

import circuit_plugin as cp
from benchmarks.gpu import WORDS, random_task, word_tokenizer
from circuit_plugin.engine import attribute

import standin_accelerator as sim
import tiny

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "head_dim": 16, "vocab_size": len(WORDS)}
FIRST = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
SECOND = ["model.layers.2", "model.layers.3", "model.norm", "lm_head"]


def measured(work):
    before = dict(sim.held)
    sim.reset()
    result = work()
    return result, {**sim.counts, "peak": max(sim.peak[device] - held for device, held in before.items())}


def error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def jobs(model, task, memory):
    graph, few = (
        model.graph,
        cp.Circuit.from_edges(model, ["input->a0.kv0<v>", "a0.h0->m3", "m3->logits", "a0.h1->logits"]),
    )

    def scores(method, **options):
        return lambda: cp.discover(model, task, method, memory=memory, **options).scores

    def metric(share, **options):
        return lambda: cp.evaluate(model, task, tiny.random_circuit(graph, share, 0), memory=memory, **options).pair_kl

    return {
        "eap": scores("eap"),
        "eap-ig": scores("eap-ig", steps=2),
        "patched": metric(0.5),
        "cut": metric(0.9),
        "hisp": scores("hisp"),
        "acdc": scores("acdc", candidates=few, objective="metric"),
        "edge-pruning": scores("edge-pruning", edges=len(graph), steps=2),
    }


def main():
    torch.set_num_threads(1)
    here = cp.load(tiny.module("llama", **SIZES), tokenizer=word_tokenizer())
    devices = dict.fromkeys(FIRST, "sim:0") | dict.fromkeys(SECOND, "sim:1")
    spread = cp.load(dispatch_model(tiny.module("llama", **SIZES), devices), tokenizer=word_tokenizer())
    single = cp.load(tiny.module("llama", **SIZES).to("sim:0"), tokenizer=word_tokenizer())
    figures = {"weight_bytes": sum(weight.nbytes for weight in here.module.parameters())}

    for name, model, task, memory in [
        ("spread", spread, random_task(12, 8), 1.5e-3),
        ("single", single, random_task(12, 8), 1.5e-3),
        ("one long pair", single, random_task(1, 64), 1.2e-3),
    ]:
        expected = {job: work() for job, work in jobs(here, task, None).items()}
        for job, work in jobs(model, task, memory).items():
            found, counts = measured(work)
            figures[f"{name}: {job}"] = counts | {"error": error(found, expected[job]), "budget": memory * 1e9}

    linear_attention = cp.load(
        tiny.module("qwen3.5", **SIZES | {"num_hidden_layers": 2}).to("sim:0"), tokenizer=word_tokenizer()
    )
    counts = measured(lambda: cp.discover(linear_attention, random_task(16, 8), "eap", memory=5e-3))[1]
    figures["linear attention"] = counts | {"budget": 5e6}

    def learned(steps, model=spread, **options):
        return cp.discover(model, random_task(32, 8), effort=(steps - 0.5) / 340, **options)

    (_, few), (ranking, more) = (measured(lambda steps=steps: learned(steps)) for steps in (2, 7))
    pairs = 5 * ranking.provenance["recipe"]["pairs_per_step"]
    figures["for 40 pairs"] = {name: (more[name] - few[name]) * 40 / pairs for name in ("waits", "uploads")}
    figures["learned"] = measured(lambda: learned(3, single, memory=3e-3))[1] | {"budget": 3e6}

    contracted_on = set()

    def linear(x, weight, own=attribute.linear):
        contracted_on.add(str(x.device))
        return own(x, weight)

    with patch.object(attribute, "linear", linear):
        cp.discover(spread, random_task(2, 4), "eap")
    figures["contracted on"] = sorted(contracted_on)

    digests = [model.identity()["weights"] for model in (here, single)]
    for model in (here, single):
        model.module.model.layers[1].mlp.up_proj.weight.data[:, 3].neg_()
    figures["digests"] = digests + [model.identity()["weights"] for model in (here, single)]
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
