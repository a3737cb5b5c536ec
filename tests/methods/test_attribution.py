import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import circuit_plugin as cp
from circuit_plugin import InputError
from circuit_plugin.engine import cpu

import slow
import tiny


def slow_integrated_gradients(model, task, directions, steps, value):
    """Δ is that of the real runs, and the gradient is a finite difference around each blended run."""
    total = 0.0
    for pair in task:
        ids = slow.ids(model, pair.clean)
        (target, clean), (_, corrupted) = slow.run(model, ids), slow.run(model, slow.ids(model, pair.corrupted))
        change = {name: clean[name] - corrupted[name] for name in clean}
        for step in range(steps):
            blend = corrupted["input"] + step / steps * change["input"]
            hook = model.module.transformer.drop.register_forward_hook(lambda *_, blend=blend: blend[None])
            here = slow.run(model, ids)[1]
            away = {name: here[name] - change[name] for name in here}
            for size in (1e-6, -1e-6):
                logits, _ = slow.run(model, ids, lambda u, v, size=size: 1 + size * directions[f"{u}->{v}"], away)
                total += value(pair, logits[-1], target[-1]) / (2 * size)
            hook.remove()
    return total / steps / len(task)


@pytest.mark.parametrize(("metric", "steps"), [("logit_diff", 1), ("logit_diff", 3), ("kl", 2)])
def test_eap_ig_averages_gradients_on_the_published_grid(metric, steps):
    model, task = tiny.model("gpt2", torch.float64), tiny.task(2)
    ranking = cp.discover(model, task, "eap-ig", steps=steps, metric=metric)
    directions = dict(zip(ranking, np.random.default_rng(0).normal(size=len(ranking)), strict=True))

    def value(pair, logits, target):
        if metric == "kl":
            return float(target.softmax(-1) @ logits.log_softmax(-1))
        return slow.logit_diff(model, pair, logits)

    expected = slow_integrated_gradients(model, task, directions, steps, value)
    assert sum(ranking[edge] * amount for edge, amount in directions.items()) == pytest.approx(expected, rel=1e-4)


def test_eap_ig_on_the_input_approaches_the_whole_effect():
    model, task = tiny.model("llama"), tiny.task(2)
    result = cp.evaluate(model, task, cp.Circuit.empty(model))
    found = cp.discover(model, task, "eap-ig", steps=200).node_scores["input"]
    assert found == pytest.approx(result.model_metric - result.empty_metric, abs=0.02)


def test_a_long_shared_prefix_changes_nothing():
    model = tiny.model("llama")
    rows = [{**row, **{side: "so " * 12 + row[side] for side in ("clean", "corrupted")}} for row in tiny.rows(4)]
    task = cp.load_task(rows)
    alone = np.mean([cp.discover(model, task[at : at + 1], "eap-ig").scores for at in range(4)], axis=0)
    assert_allclose(cp.discover(model, task, "eap-ig").scores, alone, atol=1e-5)


def test_the_onednn_path_equals_the_plain_one(monkeypatch):
    model, task = tiny.model(), tiny.task(41)
    fast = cp.discover(model, task, "eap-ig").scores
    monkeypatch.setattr(cpu, "suits_onednn", lambda *_: False)
    assert_allclose(fast, cp.discover(model, task, "eap-ig").scores, atol=1e-5)


@pytest.mark.parametrize("positions", [None, "span"])
def test_each_pairs_scores_average_to_the_total(positions):
    model, task = tiny.model(), tiny.task(5)
    ranking = cp.discover(model, task, "eap", per_pair=True, batch_size=3, positions=positions)
    assert_allclose(ranking.pair_scores.mean(0), ranking.scores, atol=1e-6)
    assert_allclose(ranking.pair_scores[3], cp.discover(model, task[3:4], "eap", positions=positions).scores, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("granularity", ["head", "layer"])
def test_a_coarse_edge_is_all_of_its_fine_edges(family, granularity):
    model, task = tiny.model(family), tiny.task(3)

    def coarse(edge):
        ends = [end.split("<")[0] for end in edge.split("->")]
        return "->".join(end.split(".")[0] if granularity == "layer" else end for end in ends)

    fine, ranking = cp.discover(model, task, "eap"), cp.discover(model, task, "eap", granularity=granularity)
    assert set(ranking) == {coarse(edge) for edge in fine}
    for edge in ranking:
        assert ranking[edge] == pytest.approx(sum(fine[part] for part in fine if coarse(part) == edge), abs=1e-5)
    circuit = tiny.random_circuit(ranking.graph, 0.6, 0)
    parts = [edge for edge in fine if coarse(edge) in circuit]
    assert_allclose(
        cp.evaluate(model, task, circuit).pair_metric, slow.measure_circuit(model, task, parts)[0], atol=5e-5
    )


@pytest.mark.parametrize("positions", ["token", "span"])
def test_positions_agree_with_the_slow_patcher(positions):
    model, task = tiny.model("gpt2", torch.float64), tiny.task(3, mixed=positions == "span")
    ranking = cp.discover(model, task, "eap", positions=positions)

    def spans(pair):
        tokens = slow.ids(model, pair.clean)
        if positions == "token":
            return [str(at) for at in range(len(tokens))]
        at = tokens.index(slow.ids(model, pair.answer[0])[1])
        return ["start"] * at + ["IO"] + ["after IO"] * (len(tokens) - at - 2) + ["last"]

    def measure(weights):
        def weight(pair, u, v):
            return torch.tensor([[weights[f"{u}->{v}@{span}"]] for span in spans(pair)], dtype=torch.float64)

        return slow.measure(model, task, weight)[0]

    circuit = tiny.random_circuit(ranking.graph, 0.7, 0)
    kept = set(circuit.edges)
    assert_allclose(
        cp.evaluate(model, task, circuit).pair_metric, measure({edge: edge in kept for edge in ranking}), atol=1e-8
    )
    direction = dict(zip(ranking, np.random.default_rng(0).normal(size=len(ranking)), strict=True))
    up, down = (
        measure({edge: 1 + size * amount for edge, amount in direction.items()}).mean() for size in (1e-6, -1e-6)
    )
    assert sum(ranking[edge] * amount for edge, amount in direction.items()) == pytest.approx(
        (up - down) / 2e-6, rel=1e-5
    )


def test_one_metric_finds_and_another_judges():
    model, task = tiny.model(), tiny.task()
    circuit = cp.discover(model, task, "eap", metric="log_prob", ablation="mean").top(30)
    stored = cp.evaluate(model, task, circuit, metric="prob_diff").to_dict()
    assert (stored["discovery"]["metric"], stored["provenance"]["metric"]) == ("log_prob", "prob_diff")
    assert stored["provenance"]["ablation"] == "mean"


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("eap", {"metric": "kl"}, "gradient is zero"),
        ("hisp", {"metric": "kl"}, "gradient is zero"),
        ("eap-ig", {"ablation": "zero"}, "no meaning under zero"),
        ("hisp", {"positions": "span"}, "not positions"),
        ("eap_ig", {}, "Did you mean 'eap-ig'"),
        ("eap", {"steps": 3}, "Unknown option of eap 'steps'"),
        ("eap-ig", {"steps": 0}, "steps is 0"),
        ("eap", {"granularity": "heads"}, "Did you mean 'head'"),
        ("acdc", {"tau": -1}, "tau is -1"),
        ("acdc", {"order": "shuffle"}, "Unknown order"),
        ("acdc", {"candidates": ["m0->logits"]}, "Give a ranking or a circuit"),
        ("acdc", {"candidates": cp.published_circuit("ioi")}, "Use their model"),
        ("eap", {"metric": lambda logits, target: logits.sum()}, "one value for each row"),
        ("eap", {"metric": lambda logits, target: logits.argmax(-1)}, "has no gradient"),
    ],
)
def test_meaningless_or_mistaken_requests_are_refused(method, options, message):
    with pytest.raises(InputError, match=message):
        cp.discover(tiny.model(), tiny.task(), method, **options)
