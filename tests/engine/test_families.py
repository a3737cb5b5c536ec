"""The engine's identities, on every supported family."""

from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin.engine.batch import Batch
from circuit_plugin.engine.patch import patch
from circuit_plugin.engine.plan import SoftEdges, whole_mask
from circuit_plugin.engine.record import record
from circuit_plugin.runner.experiment import Experiment

import slow
import tiny

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


@every_family
def test_full_and_empty_circuits_give_the_plain_logits(family):
    model, task = tiny.model(family), tiny.task()
    with Experiment(model, task) as experiment, torch.no_grad():
        net = experiment.host.net
        batch = Batch(experiment.examples, net.device)
        found = [net.logits(patch(net, batch, record(net, batch), whole_mask(net, weight))) for weight in (1.0, 0.0)]
    for logits, side in zip(found, ("clean", "corrupted"), strict=True):
        expected = torch.stack([slow.plain_logits(model, getattr(pair, side)) for pair in task])
        assert_allclose(logits, expected, atol=2e-5)


@every_family
def test_random_circuits_agree_with_the_slow_patcher(family):
    model, task = tiny.model(family), tiny.task(3)
    circuits = [tiny.random_circuit(model.graph, share, seed) for seed, share in enumerate([0.25, 0.5, 0.85])]
    for circuit, result in zip(circuits, cp.evaluate(model, task, circuits), strict=True):
        assert_allclose(
            [result.pair_metric, result.pair_kl], slow.measure_circuit(model, task, circuit.edges), atol=5e-5
        )


@every_family
def test_scores_agree_with_finite_differences(family):
    model, task = tiny.model(family, torch.float64), tiny.task(2)
    ranking = cp.discover(model, task, method="eap")
    best = list(ranking)
    into_attention = ["a0", "a1"] if model.graph.attention_inputs == "layer" else ["<q>", "<k>", "<v>"]
    kinds = [next(edge for edge in best if edge.endswith(end)) for end in (*into_attention, "m1", "logits")]
    # One edge of each kind, then a random direction through all edges at once.
    directions = [{edge: 1.0} for edge in kinds]
    directions.append(dict(zip(best, np.random.default_rng(0).uniform(-0.3, 0.3, len(best)), strict=True)))
    for direction in directions:
        expected = sum(ranking[edge] * amount for edge, amount in direction.items())
        # Most families compute their norms in float32 whatever the model's type, which limits the step.
        step, tolerance = (1e-5, 1e-7) if family in ("gpt2", "opt") else (2e-3, 5e-4)
        step = 8e-4 if family == "qwen3.5" else step  # Its metric curves more sharply.
        assert slow.derivative(model, task, direction, step) == pytest.approx(expected, abs=tolerance)
        assert abs(expected) > tolerance


# With no biases, zero ablation leaves Gemma's norms only the slow patcher's rounding errors to scale up.
@pytest.mark.parametrize(
    ("family", "ablation"),
    [*product(["gpt2", "neox-parallel", "llama"], ["mean", "position-mean", "zero"]), ("gemma2", "mean")],
)
def test_other_ablations_agree_with_the_slow_patcher(family, ablation):
    model, task = tiny.model(family, torch.float64), tiny.task(3, ablation=ablation)
    circuits = [cp.Circuit.empty(model), tiny.random_circuit(model.graph, 0.3, 0)]
    for circuit, result in zip(circuits, cp.evaluate(model, task, circuits), strict=True):
        expected = slow.measure_circuit(model, task, circuit.edges, ablation)
        assert_allclose([result.pair_metric, result.pair_kl], expected, atol=2e-5)
    ranking = cp.discover(model, task, method="eap")
    edge = next(iter(ranking))
    assert slow.derivative(model, task, {edge: 1}, 2e-3, ablation) == pytest.approx(ranking[edge], abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "llama"])
def test_results_do_not_depend_on_batch_size_order_or_padding(family):
    model, rows = tiny.model(family), tiny.rows(7)
    rows[2] = {**rows[2], **{side: rows[2][side].replace(" met", "</s> met") for side in ("clean", "corrupted")}}
    task, circuit = cp.load_task(rows), tiny.random_circuit(model.graph, 0.7, 0)
    assert len({len(slow.ids(model, pair.clean)) for pair in task}) > 2
    for method in ("eap", "eap-ig"):
        alone = np.mean([cp.discover(model, task[at : at + 1], method).scores for at in range(7)], axis=0)
        for pairs, size in [(task, 1), (task, 3), (task, 7), (task[::-1], None)]:
            assert_allclose(cp.discover(model, pairs, method, batch_size=size).scores, alone, atol=1e-5)
    for ablation in ("corrupted", "mean"):
        one, three, whole = (
            cp.evaluate(model, task, circuit, batch_size=size, ablation=ablation) for size in (1, 3, 7)
        )
        assert one.pairs == three.pairs == whole.pairs == 7
        assert_allclose([three.pair_metric, whole.pair_metric], [one.pair_metric] * 2, atol=2e-5)
        assert_allclose(
            cp.evaluate(model, task[::-1], circuit, ablation=ablation).pair_kl[::-1], one.pair_kl, atol=2e-5
        )


def test_a_large_batch_of_a_sparse_circuit_equals_small_ones():
    model, task = tiny.model(), tiny.task(120)
    circuit = tiny.random_circuit(model.graph, 0.45, 0)
    large, small = (cp.evaluate(model, task, circuit, batch_size=size) for size in (120, 8))
    assert large.kl != pytest.approx(large.empty_kl)
    assert_allclose(large.pair_metric, small.pair_metric, atol=2e-5)


@pytest.mark.parametrize("family", ["gpt2", "neox-parallel", "gemma2", "gemma4-small"])
def test_soft_masks_have_the_gradients_of_the_slow_patcher(family):
    model, task = tiny.model(family, torch.float64), tiny.task(2)
    graph, rng = model.graph, np.random.default_rng(0)
    weights, direction = rng.random(len(graph)), rng.uniform(-0.5, 0.5, len(graph))
    mask = torch.tensor(weights, requires_grad=True)
    with Experiment(model, task) as experiment, torch.enable_grad():
        net = experiment.host.net
        batch = Batch(experiment.examples, net.device)
        edges = SoftEdges(net, *graph.expand(np.arange(len(graph))), 1, real=True)
        logits = net.logits(patch(net, batch, record(net, batch), edges.mask(mask, None)))
        batch.score(experiment.metric, logits, logits).mean().backward()

    def at(step):
        named = dict(zip(cp.Circuit.full(model).edges, weights + step * direction, strict=True))
        return slow.measure(model, task, lambda _, u, v: named[f"{u}->{v}"])[0].mean()

    assert mask.grad.numpy() @ direction == pytest.approx((at(2e-3) - at(-2e-3)) / 4e-3, abs=5e-4)
