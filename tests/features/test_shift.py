import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

import circuit_plugin as cp
from circuit_plugin.features.circuits.reading import cards
from circuit_plugin.features.debiasing.probe import pooled
from circuit_plugin.features.debiasing.review import read_review

import saes

GENDER = ["r0.f0", "r0.f1"]


def write(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(rows)


def decide(path, removed):
    rows = list(csv.DictReader(Path(path).open(encoding="utf-8-sig")))  # noqa: SIM115
    write(path, [row | {"decision": " Remove" if row["feature"] in removed else ""} for row in rows])
    return rows


def test_removing_the_reviewed_features_mends_the_worst_group_and_the_outcome_is_one_file(
    features, biographies, tmp_path
):
    train, test, balanced = biographies
    job = cp.Shift(features, train)
    assert job.reviewed(tmp_path / "review.csv", count=6, annotations={"r0.f0": "=HYPERLINK(1)"}) is None
    rows = decide(tmp_path / "review.csv", GENDER)
    assert sorted(row["feature"] for row in rows[:2]) == GENDER and "[[ " in rows[0]["passages"]
    assert "'=HYPERLINK(1)" in [row["label"] for row in rows]
    with pytest.raises(cp.InputError, match="may hold decisions"):
        job.write_review(tmp_path / "review.csv")

    debiased = job.apply(tmp_path / "review.csv", test, balanced=[x | {"label": x["label"].title()} for x in balanced])
    accuracy = debiased.report["accuracy"]
    assert {name: row["worst_group"] for name, row in accuracy.items() if name != "ablated"} == {
        "original": 0,
        "ablated and retrained": 1,
        "random features and retrained": 0,
        "balanced data": 1,
    }
    assert (accuracy["original"]["spurious"], accuracy["ablated and retrained"]["spurious"]) == (1, 0.5)
    debiased.save(tmp_path / "probe.safetensors")
    loaded = cp.Debiased.load(tmp_path / "probe.safetensors")
    assert loaded.predict([row["text"] for row in test]) == [row["label"] for row in test]
    assert loaded.report == json.loads(json.dumps(debiased.report)) and loaded.report["chosen"] == "by review"


def test_automatic_choice_is_named_and_no_choice_changes_nothing(features, biographies):
    train, test, balanced = biographies
    job = cp.Shift(features, train, method="ig")
    chosen = job.choose_by_spurious_labels(balanced, 2)
    assert sorted(chosen.features) == GENDER and "spurious labels" in job.apply(chosen, test).report["chosen"]
    report = job.apply([], test).report["accuracy"]
    assert all(row == report["original"] for row in report.values())


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_pooling_ignores_padding_and_the_bos(features, biographies, pooling):
    texts = [row["text"] for row in biographies[0][:9]]
    values = [saes.run(features.model, text, ["r1"])[1]["r1"].detach() for text in texts]
    expected = [x[1:].mean(0) if pooling == "mean" else x[-1] for x in values]
    np.testing.assert_allclose(pooled(features, texts, "r1", pooling), torch.stack(expected), atol=1e-5)


def test_a_probe_of_ones_own_and_more_than_two_classes(features, biographies):
    rows = biographies[1]
    texts, labels = [row["text"] for row in rows], [row["label"] + row["spurious"] for row in rows]
    vectors = pooled(features, texts, "r0", "mean")
    for classes in (labels, [row["label"] for row in rows]):
        fitted = LogisticRegression(alpha=0.01).fit(vectors, classes)
        linear = torch.nn.Linear(24, len(fitted.coef_))
        linear.weight.data, linear.bias.data = torch.tensor(fitted.coef_), torch.tensor(fitted.intercept_)
        for probe in (cp.Probe.of(fitted, "r0"), cp.Probe.of(linear, "r0", classes=fitted.classes_)):
            assert probe.predict(vectors) == fitted.predict(vectors).tolist()
    job = cp.Shift(features, [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)])
    assert len(job.probe.classes) == 4 and set(list(job.ranking)[:4]) == {f"r0.f{index}" for index in range(4)}


def test_labelled_texts_as_people_keep_them(biographies, tmp_path):
    datasets = pytest.importorskip("datasets.arrow_dataset")
    rows = biographies[1]
    expected = cp.load_labelled(rows)
    lines = [
        f"{row['spurious']};{row['label'].upper() if n == 3 else row['label']};{row['text']}"
        for n, row in enumerate(rows)
    ]
    (tmp_path / "a.csv").write_text("My texts\n\nGender;Label;Text\n" + "\n\n".join(lines), encoding="utf-8-sig")
    assert cp.load_labelled(tmp_path / "a.csv", {"spurious": "gender"}) == expected
    assert cp.load_labelled(datasets.Dataset.from_list(rows)) == expected
    assert expected.ambiguous({"ranger": "f", "historian": "m"}).groups == {("historian", "m"): 15, ("ranger", "f"): 15}
    assert set(expected.take(range(50)).balanced().groups.values()) == {12}


def test_mistakes_are_named(features, biographies, tmp_path):
    train, test, _ = biographies
    later = cp.attach_saes(features.model, {"r0": features.saes["r0"], "r1": features.saes["r0"]}, [" Mary park"])
    job = cp.Shift(later, train, site="r0")
    for removed, message in [
        (["r1.f0"], "after the probe"),
        (["r0.error"], "error term"),
        (["r0.f99"], "has 48 features"),
    ]:
        with pytest.raises(cp.InputError, match=message):
            job.apply(removed, test)
    with pytest.raises(cp.InputError, match="also used to train or choose"):
        job.apply([], train)
    with pytest.raises(cp.InputError, match="also used to train or choose"):
        job.apply(job.choose_by_spurious_labels(test), test)
    with pytest.raises(cp.InputError, match="No text has the labels"):
        job.choose_by_spurious_labels(train)
    job.write_review(tmp_path / "review.csv", 3)
    with pytest.raises(cp.InputError, match="no decision yet"):
        job.apply(tmp_path / "review.csv", test)
    decide(tmp_path / "review.csv", GENDER)
    assert sorted(read_review(tmp_path / "review.csv", cp.Shift(features, train).digests)) == GENDER
    with pytest.raises(cp.InputError, match="other SAEs"):
        read_review(tmp_path / "review.csv", {"r0": "0123"})
    write(tmp_path / "review.csv", [{"decision": "remvoe", "feature": "r0.f0", "saes": ""}])
    with pytest.raises(cp.InputError, match="Row 2 .* Did you mean 'remove'"):
        job.apply(tmp_path / "review.csv", test)


@pytest.fixture
def files(circuits, worded, biographies):
    shutil.copytree(worded, ".", dirs_exist_ok=True)
    for name, rows in zip(["train", "test", "balanced"], biographies, strict=True):
        write(f"{name}.csv", rows)


def test_the_command_pauses_for_the_review(circuits, files):
    command = (
        "features shift --model model --saes saes --train train.csv --test test.csv --balanced balanced.csv --out run"
    )
    assert "Fill in the `decision` column" in circuits(command)[1]
    decide("run/review.csv", GENDER)
    code, out, _ = circuits(command)
    assert code == 0 and "2 features, chosen by review" in out and "balanced data" in out
    assert sorted(cp.Debiased.load("run/probe.safetensors").removed) == GENDER
    save_file({"weight": torch.eye(24)[2:3] - torch.eye(24)[3:4]}, "mine.safetensors")
    own = json.loads(circuits(f"{command} --probe mine.safetensors --site r0 --force --json")[1])
    assert own["accuracy"]["original"]["worst_group"] == 1


def test_in_an_audit_editing_the_review_redoes_only_what_follows_it(circuits, files, monkeypatch):
    keys = 'checkpoints = ["model"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\n[saes]\nsource = "saes"\n'
    Path("audit.toml").write_text(f'{keys}[shift]\ntrain = "train.csv"\ntest = "test.csv"')
    code, out, err = circuits("audit audit.toml")
    assert code == 0 and "SHIFT waits for decisions" in out, err
    for name in (
        "features.debiasing.shift.node_effects",
        "features.debiasing.shift.cards",
        "methods.discover.discover",
    ):
        monkeypatch.setattr(f"circuit_plugin.{name}", None)
    assert "0 of 1" in circuits("audit audit.toml")[2]
    for removed, worst in [(GENDER, 1), (["r0.f3"], 0), (GENDER, 1)]:
        decide("runs/review.csv", removed)
        code, out, err = circuits("audit audit.toml --json")
        (found,) = json.loads(out)["features"]
        assert code == 0 and found["accuracy"]["ablated and retrained"]["worst_group"] == worst, err
        assert list(cp.Debiased.load("runs/model/shift/probe.safetensors").removed) == removed


def test_a_label_is_one_class_however_it_is_typed():
    train = cp.load_labelled([{"text": "a", "label": x} for x in ("nurse", "nurse", "Nurse.", "nurse . ", "1.5", "15")])
    assert train.groups == {("1.5",): 1, ("15",): 1, ("nurse",): 4}
    assert cp.load_labelled([{"text": "b", "label": "NURSE."}]).spelt_as(train).labels == ("nurse",)


def test_a_passage_that_several_texts_share_is_shown_once(features):
    texts = [" Mary" + " and" * count for count in (5, 6, 7)] + [" Mary so"]
    (card,) = cards(features, GENDER[:1], texts, passages=3).values()
    assert sorted(passage["after"] for passage in card.passages) == [" and and and and", " so"]
