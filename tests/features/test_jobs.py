"""Feature circuits and behaviours from the commands and in audits, on the model with a planted circuit."""

import json
import random
from pathlib import Path

import pytest
from sklearn.metrics import adjusted_rand_score

import circuit_plugin as cp

import planted
import tiny

TRAINING = {"features": 32, "k": 4, "steps": 120}


def passages(names):
    """The model repeats the first name, so the name is what tells the predictions apart."""
    rng = random.Random(0)
    return [f" {name} {' '.join(rng.choices(tiny.WORDS, k=2))} {name}" for name in names for _ in range(20)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    pytest.importorskip("sae_lens")
    folder = tmp_path_factory.mktemp("saes")
    return cp.train_saes(planted.model(0), folder, passages(planted.NAMES), layers=[0], kinds=["m"], **TRAINING)


@pytest.mark.parametrize("by", ["attributions", "activations"])
def test_clusters_recover_planted_behaviours_each_with_its_circuit(trained, by):
    texts = passages(planted.NAMES[:3])
    features = cp.attach_saes(planted.model(0), trained, texts)
    found = cp.find_behaviours(features, texts, 3, by=by, nodes=3)
    clusters, answers = zip(*((n, x["answer"]) for n, each in enumerate(found) for x in each.examples), strict=True)
    assert len(answers) > 40 and adjusted_rand_score(answers, clusters) == 1
    assert all(texts[x["text"]] == x["context"] + x["answer"] for each in found for x in each.examples)
    assert len({frozenset(each.circuit.nodes) for each in found}) == 3 and all(each.circuit.edges for each in found)
    with pytest.raises(cp.InputError, match="gets only 0 predictions right"):
        cp.find_behaviours(features, [" and met then"], 3)


def test_the_commands_equal_the_audit(circuits):
    pytest.importorskip("sae_lens")
    Path("texts.txt").write_text("\n\n".join(passages(planted.NAMES)))
    on, options = "--model training/step-2", " ".join(f"--{name} {value}" for name, value in TRAINING.items())
    assert circuits(f"features train {on} --texts texts.txt --layer 0 --kind m {options} --out saes")[0] == 0
    code, out, _ = circuits(
        f"features circuit {on} --saes saes --task pairs.csv --nodes 20 --texts texts.txt --out run"
    )
    assert code == 0 and "without its error nodes" in " ".join(out.split()) and "explained variance" in out
    expected = json.loads(Path("run/evaluation.json").read_text())
    assert expected["faithfulness_without_errors"] > 0.7 and "nodes only" in expected["tested"]
    assert "These figures test the nodes alone" in Path("run/report.html").read_text()
    code, out, _ = circuits(f"features behaviours {on} --saes saes --texts texts.txt --clusters 8 --nodes 3 --out run")
    assert code == 0 and out.count("Behaviour(") == 8

    training = "".join(f"{name} = {value}\n" for name, value in TRAINING.items())
    Path("audit.toml").write_text(
        'checkpoints = ["training/step-2"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\n'
        f'[saes]\ntexts = "texts.txt"\nlayers = [0]\nkinds = "m"\n{training}'
        '[feature_circuit]\nnodes = 20\ntexts = "texts.txt"\n[behaviours]\ntexts = "texts.txt"\nclusters = 8\nnodes = 3'
    )
    code, out, err = circuits("audit audit.toml --json")
    assert code == 0 and json.loads(out)["features"][0]["faithfulness"] == expected["faithfulness"], err
    assert (
        cp.FeatureCircuit.load("runs/training_step-2/pairs/features/circuit.json").cards
        == cp.FeatureCircuit.load("run/circuit.json").cards
    )
    audited = Path("runs/training_step-2/behaviours.json").read_text()
    assert audited.replace(f"{Path.cwd()}/", "") == Path("run/behaviours.json").read_text()
    assert "0 of 1" in circuits("audit audit.toml")[2]
