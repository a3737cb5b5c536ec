"""What holds for all methods: they recover a planted circuit, run wherever they have a meaning, and resume."""

from functools import partial

import numpy as np
import pytest
import torch

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.engine.batch import Batch
from circuit_plugin.methods import edge_pruning, training
from circuit_plugin.methods.catalogue import METHODS, aimed_at
from circuit_plugin.runner import resume
from circuit_plugin.tasks.metrics import Metric

import planted
import slow
import tiny

QUICK = {"learned": {"effort": 0.02}, "edge-pruning": {"steps": 300, "edges": 30}, "subnetwork-probing": {"steps": 6}}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("method", METHODS)
def test_defaults_recover_a_planted_circuit(method, seed):
    model, task = planted.model(seed), planted.task(16, seed)
    ranking = cp.discover(model, task, method, seed=seed, **aimed_at(method, len(planted.EDGES)))
    if method in ("hisp", "subnetwork-probing"):
        assert set(sorted(ranking.node_scores, key=ranking.node_scores.get)[-3:]) == planted.NODES
    else:
        assert set(ranking.top(4).edges) == planted.EDGES
        assert ranking.circuit is None or set(ranking.circuit.edges) == planted.EDGES
    if ranking.circuit is not None:
        assert cp.evaluate(model, planted.task(16, seed + 9), ranking.circuit).faithfulness == pytest.approx(
            1, abs=0.05
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"granularity": "head"}),
        ("phi", {"granularity": "layer", "ablation": "mean"}),
        ("mixtral", {"granularity": "head", "ablation": "position-mean", "metric": "kl"}),
        ("opt", {"granularity": "layer", "positions": "span", "ablation": "zero"}),
    ],
)
def test_each_method_runs_or_says_why_not(method, family, settings):
    refused = {
        **dict.fromkeys(["eap", "relp", "gim"], "metric" in settings),
        "eap-ig": "ablation" in settings,
        "hisp": "metric" in settings or "positions" in settings,
        "subnetwork-probing": "positions" in settings,
    }
    model, task, options = tiny.model(family), tiny.task(4), {**settings, **QUICK.get(method, {})}
    if refused.get(method):
        with pytest.raises(InputError, match=f"^{method} "):
            cp.discover(model, task, method, **options)
        return
    ranking = cp.discover(model, task, method, **options)
    assert np.isfinite(ranking.scores).all() and np.ptp(ranking.scores) > 0
    # Removing dead edges from the ranking's better half must change nothing, and that half is not the model.
    half = cp.Circuit(ranking.graph, ranking.order[: len(ranking) // 2], None, ranking.provenance)
    whole, pruned = cp.evaluate(model, task, [half, ranking.top_or_empty(len(half))])
    assert pruned.pair_kl == pytest.approx(whole.pair_kl, abs=1e-4) and whole.kl > 1e-6


@pytest.mark.parametrize("method", ["learned", "edge-pruning", "subnetwork-probing", "acdc", "eap-acdc", "exact"])
def test_a_killed_run_resumes_to_the_same_result(method, tmp_path, monkeypatch):
    model, task = tiny.model(), tiny.task(8)
    options = {**QUICK.get(method, {}), "batch_size": 4, "seed": 1, **({"order": "random"} if "acdc" in method else {})}
    calls, limit, score = [], [np.inf], Batch.score

    def counted(*arguments):
        calls.append(None)
        if len(calls) > limit[0]:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(Batch, "score", counted)
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    expected, whole = cp.discover(model, task, method, **options), len(calls)
    calls.clear()
    limit[0] = whole - 3
    with pytest.raises(KeyboardInterrupt):
        cp.discover(model, task, method, resume=tmp_path, **options)
    limit[0] = np.inf
    other = cp.discover(model, task[:7], method, resume=tmp_path, **options)
    assert other.scores.tolist() != expected.scores.tolist()
    calls.clear()
    resumed = cp.discover(model, task, method, resume=tmp_path, **options)
    assert resumed.scores.tolist() == expected.scores.tolist() and list(resumed) == list(expected)
    assert len(calls) < 0.8 * whole and not list(tmp_path.iterdir())


def test_progress_under_one_metric_is_not_taken_up_under_another_from_the_same_code(tmp_path, monkeypatch):
    def scaled(factor, calls):
        def metric(logits, target):
            if next(calls) == 2:
                raise KeyboardInterrupt
            return factor * (logits * target.answer).sum(-1)

        return metric

    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    run = partial(cp.discover, tiny.model(), tiny.task(8), "eap", batch_size=2)
    with pytest.raises(KeyboardInterrupt):
        run(metric=scaled(1, iter(range(9))), resume=tmp_path)
    found, expected = (run(metric=scaled(5, iter([0] * 9)), **more).scores for more in ({"resume": tmp_path}, {}))
    assert list(tmp_path.iterdir()) and found.tolist() == expected.tolist()


def test_edge_pruning_starts_as_the_model_and_ends_at_the_size_asked_for():
    gates = training.hard_concrete(torch.full((1000,), edge_pruning.OPEN), torch.Generator().manual_seed(0))
    assert (gates == 1).sum() >= 995 and gates.min() > 0
    model, task = tiny.model(), tiny.task(8)
    size = len(model.graph) // 10
    with pytest.raises(InputError, match="still on, not 11. Give it more steps"):
        cp.discover(model, task, "edge-pruning", edges=size, steps=5)
    ranking = cp.discover(model, task, "edge-pruning", edges=size)
    assert size - 2 <= len(ranking.circuit) <= size
    assert ranking.provenance["sparsity"] == 1 - len(ranking.circuit) / len(ranking)
    assert cp.evaluate(model, task, ranking.circuit).kl < cp.evaluate(model, task, cp.Circuit.empty(model)).kl


def test_edge_pruning_refuses_an_empty_circuit():
    model, task = planted.model(0), planted.task(8, 0)
    with pytest.raises(InputError, match="No circuit of 1 edges reaches the logits"):
        cp.discover(model, task, "edge-pruning", edges=1, steps=150, start=cp.discover(model, task, "eap"))


@pytest.mark.parametrize("method", QUICK)
def test_a_gradient_that_is_not_finite_stops_the_training(method, monkeypatch):
    def finite_with_no_gradient(logits, target):
        return (logits - logits.detach()).sqrt().sum(-1)

    monkeypatch.setattr(training, "KL", Metric(finite_with_no_gradient))
    with pytest.raises(InputError, match="gradient is not finite at step"):
        cp.discover(tiny.model(), tiny.task(4), method, **QUICK[method])


def test_a_stream_of_pairs_is_not_kept_past_its_budget(monkeypatch):
    kept, backward = [], training.Pairs.backward

    def watched(self, *arguments):
        kept.append(sum(each.nbytes for each in self.kept.values()))
        return backward(self, *arguments)

    monkeypatch.setattr(training.Pairs, "backward", watched)
    cp.discover(tiny.model(), tiny.task(400), "edge-pruning", steps=50, edges=110, memory=0.001)
    assert 0 < kept[1] <= kept[25] == kept[-1] <= 1e6


def test_hisp_scores_an_mlp_by_its_absolute_effect_on_each_pair():
    model, task = tiny.model("gpt2", torch.float64), tiny.task(3)
    ranking = cp.discover(model, task, "hisp", granularity="layer")
    each = cp.discover(model, task, "eap", granularity="layer", per_pair=True)
    effects = np.abs(each.pair_scores[:, each.graph.indices(["m1->logits"])]).sum()

    def attention(step):
        hook = model.module.transformer.h[1].attn.c_attn.register_forward_hook(step)
        values = np.array([slow.logit_diff(model, pair, slow.plain_logits(model, pair.clean)) for pair in task])
        hook.remove()
        return values

    ablated = []
    hook = model.module.transformer.h[1].attn.c_attn.register_forward_hook(lambda *args: ablated.append(args[-1]))
    for pair in task:
        slow.plain_logits(model, pair.corrupted)
    hook.remove()
    moved = attention(lambda *args: args[-1] + 1e-7 * (args[-1] - ablated.pop(0)))
    heads = np.abs(moved - attention(lambda *_: None)).sum() / 1e-7
    assert ranking.node_scores["m1"] == pytest.approx(effects / np.hypot(effects, heads), rel=1e-4)
