"""Real GPT-2, against scores and circuits from independent tools. The model is downloaded on first use."""

import csv
import gzip
import json
from pathlib import Path

import pytest
import torch

import circuit_plugin as cp
from benchmarks.measure import DATA, GPT2, PYTHIA, reference_pairs
from circuit_plugin.methods.job import Job
from circuit_plugin.methods.prior import prior
from circuit_plugin.runner.experiment import Experiment
from circuit_plugin.tasks.loading import builtin_tasks

import slow


@pytest.fixture(scope="module")
def gpt2():
    return cp.load(GPT2, dtype="float32")


@pytest.mark.parametrize("method", ["eap", "eap-ig"])
def test_every_score_matches_the_reference(gpt2, method):
    ranking = cp.discover(gpt2, reference_pairs()[0], method)
    with gzip.open(DATA / "gpt2_ioi_scores.csv.gz", "rt") as file:
        expected = {row["edge"]: float(row[method.replace("-", "_")]) for row in csv.DictReader(file)}
    assert len(ranking) == 32_491 and dict(ranking) == pytest.approx(expected, abs=2e-5)


def test_the_reference_circuits_evaluate_alike(gpt2):
    known = json.loads((DATA / "gpt2_ioi_circuits.json").read_text())
    circuits = [cp.Circuit.from_edges(gpt2, each["edges"]) for each in known["circuits"]]
    *results, published = cp.evaluate(gpt2, reference_pairs()[1], [*circuits, cp.published_circuit("ioi")])
    for result, expected in zip(results, known["circuits"], strict=True):
        assert (result.metric, result.kl) == pytest.approx((expected["logit_diff"], expected["kl"]), abs=1e-3)
    ends = published.model_metric, published.empty_metric
    assert ends == pytest.approx((known["clean_logit_diff"], known["corrupted_logit_diff"]), abs=1e-3)
    assert published.kl == pytest.approx(0.426, abs=1e-3)


@pytest.mark.parametrize("name", builtin_tasks())
def test_gpt2_has_each_built_in_behaviour(gpt2, name):
    report = cp.check(gpt2, cp.load_task(name, size=24), positions="span")
    assert report.usable == 24 and report.behaviour.present and report.notes


def test_mean_ablation_spares_the_first_token_and_averages_the_others(gpt2):
    task, seen = cp.load_task("ioi", size=8, ablation="mean").fit(gpt2.tokenizer), []
    with gpt2.module.transformer.h[2].mlp.register_forward_hook(lambda *given: seen.append(given[-1][0].detach())):
        for pair in task:
            gpt2.module(torch.tensor([slow.ids(gpt2, pair.clean)]))
    mean = torch.cat([each[1:] for each in seen]).mean(0)
    assert seen[0][0].norm() > 2000 and mean.norm() < 20
    expected = torch.cat([torch.cat([each[:1], mean.expand_as(each[1:])]) for each in seen])
    torch.testing.assert_close(gpt2.baseline(task).outputs[2 + 2 * 2], expected, atol=1e-3, rtol=1e-4)


def test_learned_beats_its_own_prior_on_held_out_pairs(gpt2):
    train, test = (pairs[:24] for pairs in reference_pairs())
    with Experiment(gpt2, train) as experiment:
        start = prior(Job(experiment, 0), len(train), steps=2)
    before, after = cp.evaluate(gpt2, test, [start.fill(300), cp.discover(gpt2, train, effort=0.15).circuit])
    assert after.kl < 0.7 * before.kl


def test_the_manuals_graph_finds_a_plural_neuron(tmp_path, monkeypatch):
    page, outcomes = (Path(__file__).parents[1] / "docs/graphs.md").read_text(), []
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python\n")[1].split("```")[0], names := {"cp": cp, "print": outcomes.append})
    assert {"m0.n1175@2", "m2.n2830@2", "m10.n1318@8"} <= set(names["graph"].strongest(5))
    chances = [run[token] for each in outcomes for run in (each.before, each.after) for token in (" are", " is")]
    assert chances == pytest.approx([0.256, 0.006, 0, 0.279, 0.001, 0.446, 0.31, 0.01], abs=0.005)
    with pytest.raises(cp.InputError, match="' are' is far likelier"):
        cp.attribution_graph(names["model"], "The keys on the table", logits="are")


def test_pythia_whose_attention_magnifies_rounding_has_a_graph():
    prompt = "When Mary and John went to the store, John gave a drink to"
    graph = cp.attribution_graph(cp.load(PYTHIA, dtype="float32"), prompt, max_nodes=30, tests=0)
    moved = graph.intervene(source := graph.strongest(1)[0], freeze="all").moved
    assert moved == pytest.approx({target: -graph.edges[source, target] for target in moved}, abs=1e-3)
