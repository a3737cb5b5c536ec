import numpy as np
import pytest
import transformers

import circuit_plugin as cp
from circuit_plugin import InputError

import planted
import slow
import tiny


def test_faithfulness_is_a_ratio_of_means():
    model, task = planted.model(0), planted.task(8, 0)
    circuits = [cp.Circuit.empty(model), cp.Circuit.from_edges(model, planted.EDGES), cp.Circuit.full(model)]
    empty, circuit, full = (slow.measure_circuit(model, task, each.edges)[0].mean() for each in circuits)
    results = cp.evaluate(model, task, circuits)
    assert (results[2].metric, results[2].empty_metric) == pytest.approx((full, empty), abs=1e-4)
    assert [result.faithfulness for result in results] == pytest.approx(
        [0, (circuit - empty) / (full - empty), 1], abs=1e-5
    )
    assert cp.evaluate(model, task, circuits[0], metric="kl").faithfulness == pytest.approx(0, abs=1e-5)


def test_the_likeliest_tokens_and_a_changed_set_up_are_shown():
    model, task = planted.model(0), planted.task(8, 0)
    circuit = cp.discover(model, task, "eap", metric="log_prob").top(4)
    result = cp.evaluate(model, task, circuit, batch_size=2)
    for sample, pair in zip(result.top_tokens, task[:5], strict=True):
        assert sample["prompt"] == "<s>" + pair.clean
        assert [sample[run][0] for run in ("model", "circuit", "empty")] == [*pair.answer * 2, *pair.wrong_answer]
    assert result.differences == ["found with metric 'log_prob', evaluated with 'logit_diff'"]
    assert "other weights" in cp.evaluate(planted.model(1), task, circuit).differences[-1]
    twice = cp.evaluate(model, task, circuit, ablation="zero", unrelated=[task])
    assert twice.unrelated[0].metric == twice.metric


def test_there_is_no_faithfulness_without_the_behaviour():
    model = tiny.model()
    assert cp.evaluate(model, tiny.task(40), cp.Circuit.full(model)).faithfulness is None
    with pytest.raises(InputError, match="lacks the behaviour"):
        cp.smallest_circuit(model, tiny.task(40), cp.discover(model, tiny.task(), "eap"), 0.9)


def test_what_cannot_be_evaluated_is_named():
    model, task = tiny.model(), tiny.task()
    ranking = cp.discover(model, task, "eap")
    by_token = cp.discover(model, tiny.task(mixed=False), "eap", positions="token").top(50)
    longer = cp.load_task([{"clean": "Mary and", "corrupted": "Anna and", "answer": " so", "wrong_answer": " it"}])
    for pairs, circuit, message in [
        (task, ranking, "Cannot evaluate a Ranking"),
        (task, cp.published_circuit("ioi"), "12 sequential layers of 12 heads"),
        (task, [ranking.top(9), cp.discover(model, task, "eap", ablation="zero").top(9)], "differ in ablation"),
        (longer, by_token, "prompts of the same shape"),
        ("ioi", ranking.top(9), "Pass it to `load_task`"),
    ]:
        with pytest.raises(InputError, match=message):
            cp.evaluate(model, pairs, circuit)


def test_the_smallest_circuit_is_the_planted_one():
    model = planted.model(0)
    circuit = cp.smallest_circuit(model, planted.task(8, 1), cp.discover(model, planted.task(8, 0), "eap-ig"), 0.9)
    assert set(circuit.edges) == planted.EDGES and circuit.provenance["edges_asked"] == 4


def test_unrelated_tasks_are_penalised_and_reported(monkeypatch):
    # The two tasks are alike here, so the penalty has to outweigh the task itself to show.
    monkeypatch.setattr("circuit_plugin.methods.scales.UNRELATED_WEIGHT", 30)
    model, (task, other) = tiny.model(), (tiny.task(8, seed, metric="kl") for seed in (0, 1))
    found = [cp.discover(model, task, edges=40, effort=0.3, unrelated=against).circuit for against in ([], [other])]
    plain, specific = cp.evaluate(model, task, found, unrelated=[other])
    assert specific.unrelated[0].kl == pytest.approx(cp.evaluate(model, other, found[1]).kl)
    assert abs(specific.unrelated[0].faithfulness) < 0.5 * plain.unrelated[0].faithfulness


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_the_chance_that_a_true_edge_outranks_a_false_one(seed):
    graph = cp.Graph(2, 4, 4)
    scores, truth = (
        np.random.default_rng(seed).integers(0, 5, len(graph)).astype(float),
        tiny.random_circuit(graph, 0.3, seed + 9),
    )
    curve = cp.roc(cp.Ranking.by_magnitude(graph, scores), truth)
    true, false = scores[truth.kept][:, None], scores[~truth.kept]
    assert curve.pessimistic_auc == pytest.approx((true > false).mean())
    assert curve.auc == pytest.approx((true > false).mean() + (true == false).mean() / 2)


def test_a_node_enters_with_its_first_edge():
    graph = cp.Graph(1, 2, 2)
    scores = np.zeros(len(graph))
    scores[graph.indices(["input->a0.h1<k>", "m0->logits", "a0.h0->logits"])] = [3, 2, 1]
    ranking = cp.Ranking.by_magnitude(graph, scores)
    areas = [
        cp.roc(ranking, cp.Circuit.from_edges(graph, [f"{node}->logits"]), "node").auc
        for node in ("a0.h1", "m0", "a0.h0")
    ]
    assert areas == [1, 0.5, 0]


def test_check_reports_rows_behaviour_and_the_true_cache_size(tmp_path):
    model, task = planted.model(0), planted.task(12, 0)
    rows = [
        {"clean": p.clean, "corrupted": p.corrupted, "answer": p.answer, "wrong_answer": p.wrong_answer} for p in task
    ]
    report = cp.check(model, cp.load_task([*rows, {**rows[0], "corrupted": rows[0]["clean"]}]))
    assert report.usable == 12 and [row for row, _ in report.unusable] == [13]
    assert "".join(report.samples[0]["clean"]) == "<s>" + task[0].clean and report.samples[0]["answers"] == [
        list(task[0].answer)
    ]
    found, result = report.behaviour, cp.evaluate(model, task, cp.Circuit.empty(model))
    assert (found.present, found.clean_accuracy, found.ablated_accuracy) == (True, 1, 0)
    assert found.gap_interval[0] < result.model_metric - result.empty_metric < found.gap_interval[1]
    assert report.cost.cache_bytes == pytest.approx(cp.record_activations(model, task, tmp_path).nbytes, rel=0.1)
    assert cp.check(model, task, metric="kl").behaviour.metric_name == "kl"
    with pytest.raises(InputError, match="Unknown option 'dtype'"):
        cp.check(model, task, dtype="float32")
    assert not cp.check(tiny.model(), tiny.task(40)).behaviour.present


def test_check_prices_an_8b_model_from_its_config_alone(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8).save_pretrained(tmp_path)
    task = cp.load_task([{"clean": "x" * 76, "corrupted": "y" * 76}] * 1000)
    report = cp.check(tmp_path, task, dtype="bfloat16")
    assert (
        report.behaviour is None
        and report.cost.edges == 49 * sum(1 + 33 * layer for layer in range(32)) + 32 * 32 + 1057
    )
    assert report.cost.weight_bytes == pytest.approx(16.06e9, rel=0.01) and report.cost.memory_bytes > 16.06e9
    assert report.cost.cache_bytes == pytest.approx(2 * 10.6e9, rel=0.01)
