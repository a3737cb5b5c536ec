"""Neurons, relevance rules, and attribution graphs beside circuit-tracer's."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import circuit_plugin as cp

from .features import agreement_pairs
from .measure import GPT2, PYTHIA, Figures, peak_gigabytes, ratio, reference_pairs, timed

PROMPT = "<|endoftext|>The capital of the state containing the city of Dallas is"


def relp() -> Figures:
    """GPT-2 on the reference pairs: each method's scores of the twelve MLPs against patching, and its time."""
    model, (train, _) = cp.load(GPT2), reference_pairs()
    exact, figures = cp.patch_map(model, train, "mlps"), {}
    for method in ("eap", "relp", "gim"):
        scores = cp.discover(model, train, method).node_scores or {}
        figures[method] = {"correlation": np.corrcoef([scores[name] for name in exact], list(exact.values()))[0, 1]}
    times = ratio(partial(cp.discover, model, train, "relp"), partial(cp.discover, model, train, "eap"), 3)
    return figures | {"relp_over_eap": times}


def neurons(*seeds: str) -> Figures:
    """Pythia-70m's agreement: held-out faithfulness by size, of neurons by position, under mean ablation."""
    model, figures, sizes = cp.load(PYTHIA), {}, (10, 25, 50, 100)
    for seed in seeds or "012":
        (train, test), nodes = agreement_pairs(model, int(seed)), cp.neurons(model)
        ranking = nodes.rank(train, positions="token")
        results = nodes.evaluate(test, [ranking.top(size) for size in sizes], ablation="mean")
        figures[seed] = {size: result.faithfulness for size, result in zip(sizes, results, strict=True)}
    return figures


def graph(transcoders: str, peer: str = "") -> Figures:
    """GPT-2, with transcoders in circuit-tracer's files. `peer` is a Python that has circuit-tracer.

    The prompt is `PROMPT`, or the text in the folder's prompt.txt.
    """
    own = Path(transcoders, "prompt.txt")
    model, prompt = cp.load(GPT2), own.read_text(encoding="utf-8") if own.exists() else PROMPT
    work = partial(cp.attribution_graph, model, prompt, transcoders=transcoders, max_nodes=30_000, check=False)
    seconds, found = min((timed(partial(work, tests=0)) for _ in range(2)), key=lambda run: run[0])
    figures: Figures = {
        "tokens": len(found.tokens),
        "features": int((found.kinds == "feature").sum()),
        "seconds": seconds,
    }
    figures |= {"with_tests_seconds": timed(work)[0], "prune_seconds": timed(found.prune)[0], "GB": peak_gigabytes()}
    if peer:
        script = Path(__file__).with_name("tracer_script.py")
        ran = subprocess.run(
            [peer, "-P", script, transcoders, prompt], stdout=subprocess.PIPE, stderr=sys.stderr, check=True
        )
        figures["circuit_tracer"] = theirs = json.loads(ran.stdout.splitlines()[-1])
        figures["times_faster"] = theirs["seconds"] / seconds
    return figures
