"""Pairs whose prompts differ in length, in the engine and in every method."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.engine.batch import Batch
from circuit_plugin.engine.patch import patch
from circuit_plugin.engine.plan import circuit_mask
from circuit_plugin.engine.record import record
from circuit_plugin.methods.catalogue import METHODS
from circuit_plugin.runner.experiment import Experiment

import slow
import tiny

SHAPES = ["gpt2", "neox-parallel", "llama", "gemma2", "olmo2", "qwen3.5"]


def mixed(count=6, seed=0):
    return cp.load_task(tiny.unequal_rows(count, seed) + tiny.rows(2, seed))


def with_spans():
    names = ["Mary", "John Paul", "Tom and Anna", "Kate", "Sam Mark Lucy Jane", "Lucy"]
    rows = [{"who": who, "answer": tiny.NAMES[number]} for number, who in enumerate(names)]
    return cp.load_task(rows, template="When the {who} met at the park")


@pytest.mark.parametrize(("family", "seed"), [*product(SHAPES, range(2))])
def test_full_and_empty_circuits_give_the_two_plain_runs(family, seed):
    model, task = tiny.model(family), mixed(20, seed)
    with Experiment(model, task) as experiment, torch.no_grad():
        net = experiment.host.net
        batch = Batch(experiment.examples, net.device)
        masks = [circuit_mask(net, model.graph.ends(np.arange(size)), 1, real=True) for size in (len(model.graph), 0)]
        found = [net.logits(patch(net, batch, record(net, batch), mask)) for mask in masks]
    for logits, side in zip(found, ("clean", "corrupted"), strict=True):
        expected = [slow.plain_logits(model, getattr(task[pair], side)) for pair in batch.pair[: len(task)].tolist()]
        assert_allclose(logits, torch.stack(expected), atol=3e-5)


@pytest.mark.parametrize("family", SHAPES)
def test_random_circuits_agree_with_the_slow_patcher_and_lose_nothing_by_pruning(family):
    model, task = tiny.model(family), mixed()
    circuits = [tiny.random_circuit(model.graph, share, seed) for seed, share in enumerate([0.2, 0.35, 0.5, 0.85])]
    pruned = cp.evaluate(model, task, [circuit.prune() for circuit in circuits])
    for circuit, result, alive in zip(circuits, cp.evaluate(model, task, circuits), pruned, strict=True):
        expected = slow.measure_circuit(model, task, circuit.edges)
        assert_allclose([result.pair_metric, result.pair_kl], expected, atol=5e-5)
        assert_allclose(alive.pair_metric, expected[0], atol=5e-5)
        assert result.unequal_pairs == 6


@pytest.mark.parametrize("family", SHAPES)
def test_eap_agrees_with_finite_differences(family):
    model, task = tiny.model(family, torch.float64), mixed(4, 1)
    ranking = cp.discover(model, task, "eap")
    direction = dict(zip(ranking, np.random.default_rng(0).uniform(-0.3, 0.3, len(ranking)), strict=True))
    for each in (direction, {next(iter(ranking)): 1.0}):
        expected = sum(ranking[edge] * amount for edge, amount in each.items())
        assert slow.derivative(model, task, each, 2e-3) == pytest.approx(expected, abs=5e-4)
        assert abs(expected) > 5e-3


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_nothing_depends_on_batching_or_the_cache(family, tmp_path):
    model, task = tiny.model(family), mixed(9, 2)
    cache, circuit = cp.record_activations(model, task, tmp_path), tiny.random_circuit(model.graph, 0.4, 0)
    ways = [{"batch_size": 1}, {"batch_size": 3}, {}, {"activations": cache}]
    for method in ("eap", "eap-ig", "hisp"):
        alone, *others = (cp.discover(model, task, method, **way).scores for way in ways)
        assert_allclose(others, [alone] * 3, atol=2e-5)
    alone, *others = (cp.evaluate(model, task, circuit, **way).pair_metric for way in ways)
    assert_allclose(others, [alone] * 3, atol=2e-5)


@pytest.mark.parametrize(("granularity", "positions"), [("qkv", None), ("head", None), ("qkv", "span")])
def test_searches_measure_what_evaluation_does(granularity, positions):
    model, task = tiny.model("llama"), with_spans()
    graph = {"granularity": granularity, "positions": positions}
    searched = cp.discover(model, task, "acdc", tau=0.003, **graph)
    assert 0 < len(searched.circuit) < len(searched)
    (search,) = searched.provenance["searches"]
    assert search["loss"] == pytest.approx(cp.evaluate(model, task, searched.circuit).kl, abs=1e-5)

    within = tiny.random_circuit(searched.graph, 0.3 if positions else 0.5, 1)
    patched = cp.discover(model, task, "exact", within=within, **graph)
    fewer = [cp.Circuit(within.graph, np.delete(within.indices, number)) for number in range(len(within))]
    whole, alive, *results = cp.evaluate(model, task, [within, within.prune(), *fewer])
    assert alive.metric == pytest.approx(whole.metric, abs=1e-5) and np.abs(patched.scores).max() > 0.01
    assert_allclose(patched.scores[within.indices], [whole.metric - each.metric for each in results], atol=2e-5)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs(method):
    quick = {
        "learned": {"effort": 0.05},
        "edge-pruning": {"steps": 300, "edges": 30},
        "subnetwork-probing": {"steps": 5},
    }
    model, task = tiny.model(), mixed(4)
    ranking = cp.discover(model, task, method, **quick.get(method, {}))
    assert ranking.provenance["task"]["unequal_pairs"] == 4 and np.ptp(ranking.scores) > 0


def test_a_users_own_trace_gives_what_evaluation_does():
    model, task = tiny.model("llama"), mixed(5)
    baseline = model.baseline(task)
    for seed, share in enumerate([0.25, 0.4, 0.7]):
        circuit = tiny.random_circuit(model.graph, share, seed)
        with model.trace(baseline.clean):
            model.apply_circuit(circuit, baseline)
            logits = model.output.logits[:, -1].detach().save()
        found = [slow.logit_diff(model, pair, row) for pair, row in zip(task, logits, strict=True)]
        assert_allclose(found, cp.evaluate(model, task, circuit).pair_metric, atol=1e-4)


def test_answers_of_several_tokens_are_scored_at_each_aligned_position():
    rows = [{**row, "answer": " Mary Anna Tom", "wrong_answer": None} for row in tiny.unequal_rows(5)]
    model, task = tiny.model(), cp.load_task(rows)
    result = cp.evaluate(model, task, tiny.random_circuit(model.graph, 0.5, 0))
    for found, side in [(result.pair_model_metric, "clean"), (result.pair_empty_metric, "corrupted")]:
        steps = [("", " Mary"), (" Mary", " Anna"), (" Mary Anna", " Tom")]
        expected = [
            sum(slow.plain_logits(model, row[side] + more).log_softmax(0)[slow.ids(model, x)[1]] for more, x in steps)
            for row in rows
        ]
        assert_allclose(found, expected, atol=1e-4)
