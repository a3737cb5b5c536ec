"""Mean ablation leaves the first token out of the mean, and as the model has it."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import circuit_plugin as cp

import slow
import tiny


def without_a_bos(model, text):
    return model.tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("ablation", ["mean", "position-mean"])
@pytest.mark.parametrize("cached", [False, True])
def test_prompts_that_start_with_different_words(ablation, cached, monkeypatch, tmp_path):
    rows = [
        {**row, "span:IO": None, "clean": row["answer"] + row["clean"].removeprefix("When")} for row in tiny.rows(5)
    ]
    model, task = tiny.model("llama"), cp.load_task(rows, bos=False, ablation=ablation)
    circuit, cache = tiny.random_circuit(model.graph, 0.5, 0), cp.record_activations(model, task, tmp_path)
    result = cp.evaluate(model, task, circuit, batch_size=2, activations=cache if cached else None)
    baseline = model.baseline(task)
    with model.trace(baseline.clean):
        model.apply_circuit(circuit, baseline)
        traced = model.output.logits[:, -1].save()

    answers = [[without_a_bos(model, row[role])[0] for row in rows] for role in ("answer", "wrong_answer")]
    assert_allclose(
        (traced[range(5), answers[0]] - traced[range(5), answers[1]]).detach(), result.pair_metric, atol=1e-4
    )
    monkeypatch.setattr(slow, "ids", without_a_bos)
    monkeypatch.setattr(slow, "logit_diff", lambda *_: 0)
    assert_allclose(result.pair_kl, slow.measure_circuit(model, task, circuit.edges, ablation)[1], atol=1e-4)


def test_the_first_token_has_no_effect_and_no_nodes():
    model, task = tiny.model(), tiny.task(6, mixed=False, ablation="mean")
    ranking = cp.discover(model, task, "eap", positions="token")
    by_position = torch.tensor(ranking.scores).view(len(ranking.graph.spans), -1).abs().sum(1)
    assert by_position[0] == 0 < by_position[1:].min()
    baseline = model.baseline(task)
    with model.trace(baseline.clean):
        model.apply_circuit(cp.Circuit.empty(model), baseline)
        logits = model.output.logits[:, 0].save()
    assert_close(logits, model.module(baseline.clean["input_ids"]).logits[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("prompts", "ablation"),
    [
        ([" Mary met Tom"], "position-mean"),
        ([" Mary met Tom"] * 3 + [" Mary met"], "position-mean"),
        ([" Mary"], "mean"),
    ],
)
def test_a_mean_that_equals_the_run_is_refused(prompts, ablation):
    task = cp.load_task([{"clean": text, "answer": " to"} for text in prompts], ablation=ablation)
    for call in (lambda: cp.discover(tiny.model(), task, "eap"), lambda: tiny.model().baseline(task)):
        with pytest.raises(cp.InputError, match="replaced by their own values"):
            call()


@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
@pytest.mark.parametrize("metric", ["kl", "logit_diff"])
def test_a_refusal_names_only_methods_that_would_work(metric, ablation):
    model, task, refused = tiny.model(), tiny.task(3, metric=metric, ablation=ablation), {}
    for method in ("eap", "eap-ig", "hisp"):
        try:
            cp.discover(model, task, method)
        except cp.InputError as error:
            refused[method] = str(error).partition(". Use ")[2].partition(",")[0].split(" or ")
    assert len(refused) == 2 * (metric == "kl") + (ablation == "mean")
    assert all("learned" in named and not set(named) & set(refused) for named in refused.values())
