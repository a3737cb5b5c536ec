"""Real GPT-2, against scores and circuits from independent tools. The model is downloaded on first use."""

import csv
import gzip
import json

import pytest

import circuit_plugin as cp
from benchmarks.measure import DATA, GPT2, reference_pairs
from circuit_plugin.tasks.loading import builtin_tasks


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
