"""What a report measures, against slower ways to the same numbers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import circuit_plugin as cp
from circuit_plugin.evaluation.attention import attention
from circuit_plugin.evaluation.intervals import interval
from circuit_plugin.evaluation.mib import MibCurve
from circuit_plugin.report.words import pairs_tested
from circuit_plugin.runner.experiment import Experiment
from circuit_plugin.tasks.task import parts_as_recorded

import planted
import tiny


@pytest.mark.parametrize("pairs", [40, 128])
def test_intervals_cover_the_truth_about_95_times_in_100(pairs, monkeypatch):
    monkeypatch.setattr("circuit_plugin.evaluation.intervals.RESAMPLES", 500)
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        gap = rng.normal(3, 1.5, pairs)
        gained, divergence = 0.8 * gap + rng.normal(0, 1, pairs), rng.gamma(2, 0.15, pairs)
        found = [(interval(gained), 2.4), (interval(divergence), 0.3), (interval(gained, gap), 0.8)]
        covered.append([low <= truth <= high for (low, high), truth in found])
    assert all(0.92 <= share <= 0.98 for share in np.mean(covered, axis=0)), np.mean(covered, axis=0)


def test_intervals_of_one_pair_and_of_equal_values():
    assert interval(np.array([1.0])) is None and interval(np.zeros(5)) == (0, 0)


def test_a_study_of_the_planted_circuit():
    model, (train, test) = planted.model(0), planted.task(40, 0).split()
    ranking = cp.discover(model, train, "eap")
    circuit = ranking.top(8)
    data = cp.study(
        model, test, ranking, circuit=8, extras=["minimality", "stability", "exact", "mib"], train=train
    ).data
    assert data["result"]["kl"] == pytest.approx(cp.evaluate(model, test, circuit).kl, abs=1e-6)
    assert cp.Study(data).passed and abs(data["knocked_out"]["faithfulness"]) < 0.05
    assert [pair["kl"] for pair in data["worst"]] == pytest.approx(
        sorted(cp.evaluate(model, test, circuit).pair_kl)[:-6:-1], abs=1e-5
    )

    edges = {
        name: {key: column[place] for key, column in data["edges"].items()}
        for place, name in enumerate(data["edges"]["name"])
    }
    for bit, point in enumerate(data["curve"]):
        shown = cp.Circuit.from_edges(model, [name for name, edge in edges.items() if edge["sizes"] >> bit & 1])
        assert cp.evaluate(model, test, shown).faithfulness == pytest.approx(point["faithfulness"], abs=1e-5)
    for name in circuit.edges:
        for whole, key in [(circuit, "minimality"), (cp.Circuit.full(model), "exact")]:
            both = cp.evaluate(model, test, [whole, cp.Circuit.from_edges(model, set(whole.edges) - {name})])
            assert edges[name][key] == pytest.approx(both[0].metric - both[1].metric, abs=1e-4)
    assert (
        all(edges[name]["stability"] == 1 for name in planted.EDGES) and min(x["stability"] for x in edges.values()) < 1
    )
    assert data["mib"]["absolute"]["edges"] == [0, 0, 0, 1, 2, 5, 11, 22, 55, 110]
    assert data["mib"]["absolute"]["faithfulness"] == pytest.approx([0] * 5 + [1] * 5, abs=0.02)


def test_mibs_areas_have_the_published_weights():
    weights = [MibCurve([], list(row)).cpr for row in np.eye(10)]
    assert weights == pytest.approx([0.0005, 0.002, 0.004, 0.0075, 0.02, 0.04, 0.075, 0.2, 0.4, 0.25])
    reproduced = MibCurve([], [0, 0, 0.15, 4.64, 10.45, 13.02, 13.77, 14.09, 14.31, 1])
    assert (reproduced.cpr, reproduced.cmd) == pytest.approx((10.59, 9.60), abs=0.01)


def test_signed_and_absolute_curves_take_different_edges():
    model, task = planted.model(0), planted.task(12, 0)
    found = cp.discover(model, task, "eap")
    flipped = cp.Ranking.by_magnitude(found.graph, -found.scores)
    assert [cp.mib_curve(model, task, flipped, signed).faithfulness[7] > 0.9 for signed in (False, True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox-parallel", "gemma2"])
def test_attention_equals_the_models_own(family):
    eager, task = tiny.module(family), tiny.task(1, seed=2)
    eager.set_attn_implementation("eager")
    with Experiment(cp.load(eager, tokenizer=tiny.tokenizer()), task) as experiment:
        found = np.stack([*attention(experiment, ["a0.h1", "a1.h3"], 4, 100).values()])
    expected = eager(torch.tensor([experiment.examples[0]["clean"]]), output_attentions=True).attentions
    np.testing.assert_allclose(found, torch.stack([expected[0][0, 1, -4:], expected[1][0, 3, -4:]]).detach(), atol=1e-5)


def test_each_circuit_is_run_in_the_others_place():
    cases = [
        (model, planted.task(12, 0), cp.discover(model, planted.task(12, 1), "eap").top(4))
        for model in (planted.model(0), planted.variant("moved"))
    ]
    table = [[result.faithfulness for result in row] for row in cp.cross_evaluate(cases)]
    np.testing.assert_allclose(table, np.eye(2), atol=0.05)


def test_halves_of_different_sets_of_pairs_are_not_called_held_out():
    model, whole = planted.model(0), planted.task(24, 0)
    (train, test), (_, other) = whole[:12].split(), whole.split()
    assert set(train) & set(other)
    ranking = cp.discover(model, train, "eap")
    said = [pairs_tested(ranking.provenance, cp.evaluate(model, x, ranking.top(4)).provenance) for x in (test, other)]
    assert said == ["6 held-out pairs", "12 pairs (not known to be held out)"]
    assert parts_as_recorded(whole[:12], ranking.provenance["task"]) == (train, test)
    assert parts_as_recorded(whole, ranking.provenance["task"]) == (None, whole)


def test_generated_pairs_record_one_split_whether_they_are_fitted_before_it_or_after():
    task, tokenizer = cp.load_task("ioi", size=20), tiny.tokenizer()
    before, after = task.fit(tokenizer).split()[0], task.split()[0].fit(tokenizer)
    assert before.origin == after.origin != task.split()[0].origin


def test_the_methods_say_where_a_circuit_was_found_if_that_is_elsewhere():
    model, task = planted.model(0), planted.task(8, 0)
    ranking = cp.discover(model, replace(task, name="first"), "eap")
    weights = f"weights {model.identity()['weights'][:12]}"
    page = cp.study(planted.model(1), task, ranking, circuit=4).html()
    assert "8 pairs of the task first, in " in page and weights in page


def test_a_circuit_without_scores_gets_no_made_up_scores_or_sizes():
    model, task = planted.model(0), planted.task(8, 0)
    circuit = cp.Circuit.from_edges(model, sorted(planted.EDGES | {"input->logits", "input->m0", "m0->logits"}))
    found = cp.study(model, task, circuit)
    assert found.data["edges"]["score"] is None and len(found.data["curve"]) == 1 and '"Score"' not in found.html()
    assert len(set(cp.draw(circuit).axes[0].collections[0].get_linewidths())) == 1
    assert not cp.evaluate(model, task, cp.random_circuit(circuit)).differences
    with pytest.raises(cp.InputError, match="mib needs a ranking"):
        cp.study(model, task, circuit, extras=["mib"])


def test_the_stability_of_a_methods_own_circuit_counts_its_own_choices(monkeypatch):
    model, task = planted.model(0), planted.task(8, 0)
    ranking = cp.discover(model, task, "eap")
    ranking = replace(ranking, circuit=ranking.top(4))
    again = [ranking, replace(ranking, circuit=ranking.top(0))]
    monkeypatch.setattr("circuit_plugin.methods.resample.repeat", lambda *_: again)
    edges = cp.study(model, task, ranking, extras=["stability"], train=task).data["edges"]
    assert edges["stability"][:4] == [0.5] * 4


@pytest.mark.parametrize("curve_pairs", [8, 128])
def test_a_study_can_start_from_a_result_on_the_same_pairs(curve_pairs, monkeypatch):
    monkeypatch.setattr("circuit_plugin.report.study.CURVE_PAIRS", curve_pairs)
    model, (train, test) = planted.model(0), planted.task(40, 0).split()
    ranking = cp.discover(model, train, "eap")
    result = cp.evaluate(model, test, ranking.top(8))
    assert cp.study(model, test, ranking, circuit=result).data == cp.study(model, test, ranking, circuit=8).data
    with pytest.raises(cp.InputError, match="other pairs"):
        cp.study(model, train, ranking, circuit=result)


def test_a_filtered_task_keeps_its_rows_and_says_so():
    model, task = tiny.model(), cp.load_task(tiny.rows(9))
    whole = cp.evaluate(model, task, cp.Circuit.full(model))
    rows = [row for row, margin in zip(whole.rows, whole.pair_model_metric, strict=True) if margin > 0]
    found = cp.study(model, task.only(rows), cp.discover(model, task, "eap"), circuit=5)
    assert found.data["result"]["model_metric"] == pytest.approx(whole.pair_model_metric.clip(0).sum() / len(rows))
    assert f"filtered out {9 - len(rows)} pair" in found.html()
    for wrong, message in [([], "No row"), ([1, 99], "has no row 99")]:
        with pytest.raises(cp.InputError, match=message):
            task.only(wrong)
