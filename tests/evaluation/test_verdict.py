"""Controls that a wrong circuit fails, and a verdict that follows them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import circuit_plugin as cp
from circuit_plugin.evaluation.controls import in_trunk, knocked_out
from circuit_plugin.evaluation.verdict import completeness, verdict

import planted
import slow
import tiny


def figures(share, spread=0.02, **more):
    ends = None if share is None or spread is None else (share - spread, share + spread)
    return {"faithfulness": share, "intervals": {"faithfulness": ends}, "edges": 9, "agreement": 0.9, "kl": 1, **more}


@pytest.mark.parametrize(
    ("result", "random", "tone", "words"),
    [
        (figures(None), 0, "bad", "does not show"),
        (figures(-0.21), 0, "bad", "do not carry the behaviour (−21% of it)"),
        (figures(-0.001), 0, "bad", "(0% of it)"),
        (figures(0.6), 0, "warn", "only part"),
        (figures(1.1), 0, "good", "carry"),
        (figures(1.6), 0, "warn", "over-optimised"),
        (figures(0.85, 0.1), 0, "warn", "interval runs from 75% to 95%"),
        (figures(1.15, 0.1), 0, "warn", "interval runs from 105% to 125%"),
        (figures(1, None), 0, "warn", "one pair"),
        (figures(1, agreement=10 / 22), 0, "warn", "on only 45% of the pairs"),
        (figures(0.95), 0.92, "warn", "a random circuit of the same shape does about as well (92%)"),
        (figures(0.95), None, "warn", "too weak"),
        (figures(0.85, faithfulness_without_errors=0.0), 0, "warn", "only 0% without error nodes"),
        (figures(0.85, faithfulness_without_errors=0.74), 0, "good", "carry"),
    ],
)
def test_verdicts(result, random, tone, words):
    found = verdict(result, [figures(0), figures(random)])
    assert (found.tone, found.passed) == (tone, tone == "good") and words in found.headline


@pytest.mark.parametrize(
    ("passed", "without", "words"),
    [
        (True, figures(0.0, kl=3), "is complete"),
        (False, figures(0.0, kl=3), "not shown to be enough"),
        (True, figures(0.17, kl=3), "no more than chance"),
        (True, figures(0.0, kl=0.8), "no more than chance"),
        (True, figures(0.1, 0.15, kl=3), "Other edges may carry"),
        (True, figures(0.9, kl=3), "Other edges carry"),
    ],
)
def test_a_knock_out_counts_only_beside_those_of_random_circuits(passed, without, words):
    complete, sentence = completeness(passed, without, [figures(0.15), figures(0.4)])
    assert words in sentence and complete == ("complete" in sentence) == (words == "is complete")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("graph", [cp.Graph(4, 6, 6), cp.Graph(4, 6, 2), cp.Graph(3, 4, 1, parallel=True)], ids=str)
@pytest.mark.parametrize(
    "settings",
    [{}, {"granularity": "head", "positions": "span", "spans": ("a", "b")}, {"granularity": "layer"}],
    ids=str,
)
def test_a_random_circuit_keeps_the_trunk_the_layers_and_the_degrees(graph, settings, seed):
    like = tiny.random_circuit(
        replace(graph, n_layers=8 if "layer" in str(settings) else graph.n_layers, **settings), 0.3, seed
    )
    drawn = cp.random_circuit(like, seed)

    def shape(circuit):
        rest = cp.Circuit(circuit.graph, circuit.indices[~in_trunk(circuit)]).to_table()
        ends = [Counter(rest[side].to_pylist()) for side in ("sender", "receiver")]
        degrees = [sorted((name.partition(".")[0], count) for name, count in end.items()) for end in ends]
        return set(circuit.indices[in_trunk(circuit)]), degrees

    assert shape(drawn) == shape(like) and len(drawn) == len(like)
    assert like != drawn == cp.random_circuit(like, seed) != cp.random_circuit(like, seed + 1)
    assert set(knocked_out(like).complement().edges) == {
        x for x in like.edges if "m0" not in x.partition("@")[0].split("->")
    }


def test_only_the_planted_circuit_passes():
    model, task = planted.model(0), planted.task(16, 0)
    right = cp.Circuit.from_edges(model, sorted(planted.EDGES))
    found = cp.study(model, task, right)
    assert found.passed and "is complete" in found.html()
    assert all(each["faithfulness"] > 0.9 for each in found.data["random_knocked_out"])
    other = cp.discover(planted.variant("moved"), task, "eap").top(4)
    trunk = cp.Circuit.from_edges(model, ["a0.h1->m0"])
    for wrong in (other, cp.random_circuit(right), trunk, cp.Circuit.full(model)):
        found = cp.study(model, task, wrong)
        assert not found.passed and "complete" not in found.html().lower()


def test_agreement_counts_the_pairs_that_keep_the_models_likeliest_token():
    model, task = tiny.model(), tiny.task(24)
    result = cp.evaluate(model, task, cp.Circuit.empty(model))
    tops = [[slow.plain_logits(model, text).argmax() for text in (pair.clean, pair.corrupted)] for pair in task]
    assert result.pair_agrees.tolist() == [bool(clean == corrupted) for clean, corrupted in tops]
    assert 0 < result.agreement == np.mean(result.pair_agrees) < 1
