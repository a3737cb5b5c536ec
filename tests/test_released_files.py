"""What a release stored opens, whole, in every later one. The files in data/0.1.0 are never to be written again.

Release 0.1.0 made them from `planted.model(0)`. In its audit, step-1 was that model and step-2 the variant "moved".
"""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import circuit_plugin as cp
from circuit_plugin.features.debiasing.review import read_review
from circuit_plugin.report.pages import write_review_page

import planted

FILES = Path(__file__).parent / "data" / "0.1.0"


def stored(name):
    return json.loads((FILES / name).read_bytes())


def holds(opened, written):
    """Whether all that was written is there. A later release may add to it."""
    if isinstance(written, dict):
        return all(key in opened and holds(opened[key], value) for key, value in written.items())
    if isinstance(written, list):
        return len(opened) == len(written) and all(map(holds, opened, written, strict=True))
    return opened == written


def test_a_ranking_and_a_circuit():
    ranking, table = cp.Ranking.load(FILES / "ranking.parquet"), pq.read_table(FILES / "ranking.parquet")
    assert list(ranking.items()) == list(zip(table["edge"].to_pylist(), table["score"].to_pylist(), strict=True))
    assert holds(ranking.provenance, json.loads(table.schema.metadata[b"circuit_plugin"])["provenance"])
    circuit, written = cp.Circuit.load(FILES / "circuit.json"), stored("circuit.json")
    assert (circuit.edges, circuit.scores.tolist()) == (written["edges"], written["scores"])
    assert holds(circuit.provenance, written["provenance"]) and circuit == ranking.top(4)
    assert cp.evaluate(planted.model(0), planted.task(12, 0), circuit).faithfulness == pytest.approx(1, abs=0.05)


def test_a_study_and_its_page(tmp_path):
    study, written = cp.Study.load(FILES / "study.json"), stored("study.json")
    assert holds(study.data, written) and set(study.leading_circuit().edges) == planted.EDGES
    page = study.save(tmp_path).read_text()
    assert f"{written['result']['faithfulness']:.2f}" in page and "a1.h2" in page and repr(study).startswith("Study(")


def test_a_ranking_and_a_circuit_of_features():
    ranking, written = cp.FeatureRanking.load(FILES / "feature-ranking.json"), stored("feature-ranking.json")
    assert list(ranking.items()) == list(written["effects"].items()) and holds(
        ranking.provenance, written["provenance"]
    )
    circuit, written = cp.FeatureCircuit.load(FILES / "feature-circuit.json"), stored("feature-circuit.json")
    assert holds(asdict(circuit), {part: written[part] for part in ("effects", "edges", "cards", "provenance")})
    assert len(circuit) == 4 and circuit.edges and all(card.passages for card in circuit.cards.values())


def test_a_probe_and_its_review(tmp_path):
    probe = cp.Debiased.load(FILES / "probe.safetensors", planted.model(0))
    assert probe.removed == ("m0.f6",) and probe.predict([" Mary so it", " John so it"]) == ["Mary", "John"]
    assert probe.report["chosen"] == "by review" and probe.report["accuracy"]["ablated"]["worst_group"] == 1
    review = Path(shutil.copy(FILES / "review.csv", tmp_path))
    rows = list(csv.DictReader(review.read_text(encoding="utf-8-sig").splitlines()))
    digests = {site: sae.digest[:16] for site, sae in probe.features.saes.items()}
    assert read_review(review, digests) == {"m0.f6": "remove", rows[1]["feature"]: "keep"}
    page = write_review_page(review).read_text()
    assert all(row["feature"] in page for row in rows) and page.count("<mark>") == 3 * len(rows)


@pytest.fixture
def project(tmp_path):
    """The audit's folder, from which the trainer has deleted both checkpoints."""
    return shutil.copytree(FILES / "audit", tmp_path / "project")


def test_an_audits_history_and_results(project):
    written = pq.read_table(project / "results/history.parquet").drop_columns("state").to_pylist()
    opened = cp.Audit.read(project / "audit.toml").history().table().to_pylist()
    assert [row["status"] for row in opened] == ["baseline", "different circuit"] and holds(opened, written)
    for row in written:
        folder = project / "results" / row["checkpoint"] / "pairs/eap"
        assert cp.Circuit.load(folder / "circuit.json").edges == row["edges"]
        assert cp.Ranking.load(folder / "ranking.parquet").top(4).edges == row["edges"]


def test_an_audits_baseline_still_judges_later_checkpoints(project, saved):
    for step, kind in [(3, "moved"), (4, "noisy")]:
        shutil.copytree(saved / kind, project / f"training/step-{step}")
    audit = cp.Audit.read(project / "audit.toml")
    for partition in audit.partitions():
        partition.drift()
    assert [(x.state, x.status, x.baseline) for x in audit.history().findings] == [
        ("gone", "baseline", None),
        ("gone", "different circuit", "training_step-1"),
        ("current", "different circuit", "training_step-1"),
        ("current", "stable", "training_step-1"),
    ]


def test_an_audit_knows_a_checkpoint_by_the_same_digest(project):
    """Its findings keep their place by this, and its trained SAEs and their reviews are found by it."""
    (folder := project / "training/step-3").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    (partition,) = cp.Audit.read(project / "audit.toml").partitions()
    assert partition.weights.contents == "e2538ad36663ce366281aff4ea01edee"
