from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import spearmanr

import circuit_plugin as cp
from circuit_plugin.methods.resample import repeat

import planted
import tiny


def scored(graph, scores):
    return cp.Circuit(graph, graph.indices(scores), np.array(list(scores.values()), dtype=float))


def test_figures_worked_by_hand():
    graph = tiny.model().graph
    first = scored(graph, {"input->m0": 2, "m0->logits": 1, "m1->logits": -1})
    second = scored(graph, {"m0->logits": 4, "input->m0": 2, "m1->logits": 1, "input->logits": 1})
    found = cp.compare(first, second)
    # Shares of (.5, .25, -.25) and (.25, .5, .125, .125) have .5 in common, of 1.5.
    assert (found.overlap, found.weighted_overlap, found.node_overlap) == pytest.approx((3 / 4, 1 / 3, 1))
    assert (found.rank_correlation, found.gained, found.lost) == (pytest.approx(0.5), ["input->logits"], [])
    unscored = cp.compare(cp.Circuit.empty(graph), cp.Circuit.empty(graph))
    assert (unscored.overlap, unscored.weighted_overlap, unscored.rank_correlation) == (1, None, None)


@pytest.mark.parametrize("seed", range(5))
def test_rankings_agree_with_scipy_and_in_both_directions(seed):
    graph, rng = tiny.model().graph, np.random.default_rng(seed)
    scores = rng.normal(size=len(graph))
    a, b = (cp.Ranking.by_magnitude(graph, x) for x in (scores, scores + 0.3 * rng.normal(size=len(graph))))
    found, back, either = cp.compare(a, b, 50), cp.compare(b, a, 50), {*a.top(50).edges, *b.top(50).edges}
    expected = spearmanr([abs(a[edge]) for edge in either], [abs(b[edge]) for edge in either]).statistic
    assert found.rank_correlation == pytest.approx(expected) and found.gained == back.lost
    assert (found.overlap, found.weighted_overlap) == pytest.approx((back.overlap, back.weighted_overlap))
    assert 0 < found.weighted_overlap < cp.compare(a, a, 50).weighted_overlap == pytest.approx(1)


def test_different_graphs_are_refused():
    with pytest.raises(cp.InputError, match="different graphs"):
        cp.compare(cp.Circuit.full(tiny.model()), cp.Circuit.full(tiny.model("llama")))


def test_resampling_moves_the_scores_and_keeps_a_real_circuit():
    model, task = planted.model(0), planted.task(12, 0)
    rankings = cp.resample(model, task, "eap", repeats=3)
    assert len({ranking["a1.h2->logits"] for ranking in rankings}) == 3
    assert all(set(ranking.top(4).edges) == planted.EDGES for ranking in rankings)
    assert np.array_equal(cp.resample(model, task, "eap", repeats=1)[0].scores, rankings[0].scores)


def test_a_method_is_not_repeated_under_another_metric():
    def answers_logit(logits, target):
        return (logits * target.answer).sum(-1)

    model, task = planted.model(0), planted.task(4, 0)
    ranking = cp.discover(model, task, "eap", metric=answers_logit)
    with pytest.raises(cp.InputError, match="was given the metric answers_logit"):
        repeat(model, task, ranking, 1)
    assert repeat(model, replace(task, metric=answers_logit), ranking, 1)[0].provenance["metric"] == "answers_logit"
