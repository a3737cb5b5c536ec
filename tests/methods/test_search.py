"""ACDC and exact patching, against loops that evaluate one circuit at a time."""

import numpy as np
import pytest
import torch

import circuit_plugin as cp

import slow
import tiny


def one_by_one(model, task, graph, tau, objective="kl", reverse=False, start=None):
    """The paper's loop, with no shortcut: dead nodes' edges are tested like any other."""

    def loss(kept):
        result = cp.evaluate(model, task, cp.Circuit(graph, np.flatnonzero(kept)))
        return result.kl if objective == "kl" else -result.metric

    kept = np.ones(len(graph), dtype=bool) if start is None else start.copy()
    span, sender, receiver = graph.ends(np.arange(len(graph)))
    current = loss(kept)
    for edge in np.lexsort([span, sender if reverse else -sender, -receiver]):
        if kept[edge]:
            kept[edge] = False
            if (new := loss(kept)) - current < tau:
                current = new
            else:
                kept[edge] = True
    return cp.Circuit(graph, np.flatnonzero(kept), None, {"ablation": task.default_ablation}).prune()


@pytest.mark.parametrize(
    ("family", "ablation", "options"),
    [
        ("gpt2", "corrupted", {"tau": 0.003}),
        ("gpt2", "corrupted", {"tau": 0.003, "order": "reversed", "batch_size": 2}),
        ("neox-parallel", "corrupted", {"tau": 0.01, "objective": "metric"}),
        ("llama", "mean", {"tau": 0.01}),
        ("gemma2", "corrupted", {"tau": 0.002}),
        ("llama", "corrupted", {"tau": 0.002, "granularity": "layer", "positions": "span"}),
    ],
)
def test_acdc_keeps_exactly_the_edges_of_the_plain_loop(family, ablation, options):
    model, task = tiny.model(family, torch.float64), tiny.task(4, ablation=ablation)
    ranking = cp.discover(model, task, "acdc", **options)
    reverse = options.get("order") == "reversed"
    expected = one_by_one(model, task, ranking.graph, options["tau"], options.get("objective", "kl"), reverse)
    assert 4 < len(expected) < 0.8 * len(ranking)
    assert set(ranking.circuit.edges) == set(expected.edges)


def test_candidates_restrict_the_search_and_order_the_rest():
    model, task = tiny.model("gpt2", torch.float64), tiny.task(4)
    prior = cp.discover(model, task, "eap-ig")
    ranking = cp.discover(model, task, "acdc", tau=0.003, candidates=prior, keep=50)
    start = cp.Circuit(prior.graph, prior.order[:50]).kept
    assert len(ranking.circuit) and ranking.circuit == one_by_one(model, task, prior.graph, 0.003, start=start)
    assert list(ranking)[50:] == list(prior)[50:]


def test_a_sweep_ranks_edges_by_the_searches_that_keep_them():
    model, task, taus = tiny.model(), tiny.task(4), [0.001, 0.02]
    ranking = cp.discover(model, task, "acdc", tau=taus)
    singles = [cp.discover(model, task, "acdc", tau=tau).circuit for tau in taus]
    assert ranking.circuit is None and len(singles[0]) > len(singles[1])
    assert ranking.scores.tolist() == np.mean([circuit.kept for circuit in singles], axis=0).tolist()


def test_the_effect_of_the_order_is_reported():
    model, task = tiny.model(), tiny.task(4)
    searches = cp.discover(model, task, "acdc", tau=0.005, order=["paper", "random"]).provenance["searches"]
    paper, shuffled = (
        set(cp.discover(model, task, "acdc", tau=0.005, order=order).circuit.edges) for order in ("paper", "random")
    )
    assert paper != shuffled
    assert searches[1]["overlap_with_first"] == pytest.approx(len(paper & shuffled) / len(paper | shuffled))


@pytest.mark.parametrize(("family", "ablation"), [("gptj", "corrupted"), ("gemma3", "corrupted"), ("llama", "zero")])
def test_exact_is_the_fall_in_the_metric_without_one_edge(family, ablation):
    model, task = tiny.model(family), tiny.task(3, ablation=ablation)
    candidates, everything = tiny.random_circuit(model.graph, 0.08, 0), set(cp.Circuit.full(model).edges)
    ranking = cp.discover(model, task, "exact", candidates=candidates, batch_size=2)
    whole = slow.measure_circuit(model, task, everything, ablation)[0].mean()
    assert set(list(ranking)[: len(candidates)]) == set(candidates.edges)
    for edge in candidates.edges:
        without = slow.measure_circuit(model, task, everything - {edge}, ablation)[0].mean()
        assert ranking[edge] == pytest.approx(whole - without, abs=5e-5)
