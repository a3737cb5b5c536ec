"""The commands and the pipeline, on a small model with a planted circuit."""

import csv
import json
import subprocess
import sys

import pytest

import circuit_plugin as cp
from pipelines.assets import definitions
from pipelines.cli import main
from pipelines.config import Audit

import planted


@pytest.fixture
def circuits(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds two checkpoints and pairs.csv. Gives its exit code and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    for seed, step in enumerate([2, 10]):
        model = planted.model(seed)
        model.module.save_pretrained(f"training/step-{step}")
        model.tokenizer.save_pretrained(f"training/step-{step}")
    rows = [[pair.clean, pair.corrupted, *pair.answer, *pair.wrong_answer] for pair in planted.task(24, 0)]
    for name, more in [("pairs.csv", []), ("uneven.csv", [[" Mary [bold]", " Tom", " Mary", " Tom"]])]:
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([["clean", "corrupted", "answer", "wrong_answer"], *rows, *more])

    def run(command):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["circuits", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


ON = "--model training/step-2 --task pairs.csv"


def script(method, edges, step=2):
    model = cp.load(f"training/step-{step}")
    train, test = cp.load_task("pairs.csv").split()
    return cp.evaluate(model, test, cp.discover(model, train, method).top(edges))


def test_discover_equals_the_script_and_evaluate_reads_its_circuit(circuits):
    code, out, _ = circuits(f"discover {ON} --method eap-ig --edges 6 --out run --json")
    found, expected = json.loads(out), script("eap-ig", 6)
    assert code == 0 and (found["kl"], found["faithfulness"]) == (expected.kl, expected.faithfulness)
    assert cp.Circuit.load("run/circuit.json") == expected.circuit == cp.Ranking.load("run/ranking.parquet").top(6)
    code, out, _ = circuits(f"evaluate {ON} --circuit run/circuit.json --json")
    assert code == 0 and json.loads(out)["pairs"] == 24 and json.loads(out)["faithfulness"] > 0.95


def test_the_summary_names_its_figures_and_skipped_rows(circuits):
    code, out, _ = circuits(
        "discover --model training/step-2 --task uneven.csv --skip-unusable --edges 4 --effort 0.1 --out run"
    )
    assert code == 0
    for text in (
        "learned",
        "4 of 110 edges (4 asked for), 5 nodes",
        "corrupted -",
        "Faithfulness",
        "1 unusable rows: 26",
        *planted.EDGES,
    ):
        assert text in out


def test_method_options_reach_the_method(circuits):
    assert circuits(f"discover {ON} --method eap --faithfulness 0.9 --out prior")[0] == 0
    assert set(cp.Circuit.load("prior/circuit.json").edges) == planted.EDGES
    options = "--tau 0.01 --order paper --order random --candidates prior/ranking.parquet --set keep=20 --train-pairs 4"
    code, out, _ = circuits(f"discover {ON} --method acdc {options} --out run")
    assert code == 0 and "random order: 4 edges" in out and "on 4 pairs" in out
    assert cp.Ranking.load("run/ranking.parquet").provenance["options"]["keep"] == 20


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"discover {ON} --method epa --out run", "Did you mean 'eap'"),
        (f"discover {ON} --method eap --tau 0.1 --out run", "Unknown option of eap 'tau'"),
        (f"discover {ON} --out pairs.csv", "Cannot make the folder"),
        (f"discover {ON} --edges 5 --faithfulness 0 --out run", "faithfulness is 0"),
        (f"discover {ON} --column clean --out run", "Write NAME=VALUE"),
        ("discover --model ./nowhere --task pairs.csv --out run", "no model folder ./nowhere"),
        ("discover --model training/step-2 --task uneven.csv --out run", "row 26"),
        (f"evaluate {ON} --circuit absent.json", "Cannot read absent.json"),
        ("audit absent.toml", "Cannot read absent.toml"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(circuits, command, message):
    code, out, err = circuits(command)
    assert code == 2 and message in err and "Traceback" not in err and not out


def test_check_shows_tokens_rows_behaviour_and_cost(circuits):
    code, out, _ = circuits("check --model training/step-2 --task uneven.csv")
    assert code == 2
    for text in (
        "<s>| ",
        "Row 26 is unusable",
        "[|b|o|l|d|]",
        "95% interval",
        "clean 100.0%",
        "present",
        "110 edges",
        "Cache",
    ):
        assert text in out
    code, out, _ = circuits(f"check {ON} --no-weights --json")
    assert code == 0 and json.loads(out)["behaviour"] is None and json.loads(out)["usable"] == 24


AUDIT = """
checkpoints = ["training/step-*"]
tasks = ["pairs.csv"]
methods = ["eap", {name = "eap-ig", steps = 5}]
edges = 6
"""


def test_an_audit_equals_the_script_and_reads_its_cached_activations(circuits, tmp_path, monkeypatch):
    (tmp_path / "audit.toml").write_text(AUDIT)
    expected = [script(method, 6, step) for step in (2, 10) for method in ("eap", "eap-ig")]
    # Without these, no step can run the corrupted or the clean prompts for itself.
    monkeypatch.setattr("circuit_plugin.plugin.experiment.ablated_run", None)
    monkeypatch.setattr("circuit_plugin.plugin.experiment.record", None)
    code, out, err = circuits("audit audit.toml --json")
    results = json.loads(out)["results"]
    assert code == 0, err
    assert [result["checkpoint"] for result in results] == ["training_step-2"] * 2 + ["training_step-10"] * 2
    assert [result["metric"] for result in results] == pytest.approx([result.metric for result in expected], abs=1e-4)
    assert cp.Circuit.load("runs/training_step-10/pairs/eap-ig/circuit.json") == expected[-1].circuit


def test_a_broken_checkpoint_fails_alone(circuits, tmp_path):
    (tmp_path / "audit.toml").write_text(AUDIT)
    (tmp_path / "training/step-2/model.safetensors").write_bytes(b"half")
    code, out, err = circuits("audit audit.toml")
    assert code == 2 and "Error in training_step-2, pairs: Cannot load" in err and "Traceback" not in err
    assert out.count("Faithfulness") == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("edges", "edgse", "Did you mean 'edges'"),
        ("= 6", '= "many"', "`edges`"),
        ("step-*", "stop-*", "No checkpoint folder matches"),
        ("steps", "stpes", "Did you mean 'steps'"),
        ("pairs.csv", "pears.csv", "no task file"),
        ("edges = 6", 'schedule = "daily"', "cron"),
    ],
)
def test_mistakes_in_an_audit_file_are_named_before_any_work(circuits, tmp_path, old, new, message):
    (tmp_path / "audit.toml").write_text(AUDIT.replace(old, new))
    code, _, err = circuits("audit audit.toml")
    assert code == 2 and message in err and not (tmp_path / "runs").exists()


def test_the_assets_form_a_chain_and_load_without_torch(tmp_path):
    path = tmp_path / "audit.toml"
    path.write_text('checkpoints = ["org/name@step1", "org/name@step2"]\ntasks = ["ioi"]\nschedule = "0 3 * * *"')
    audit = Audit.read(path)
    assert [entry.options["revision"] for entry in audit.checkpoints.values()] == ["step1", "step2"]
    graph = definitions(audit).resolve_asset_graph()
    assert [key.path[0] for key in graph.toposorted_asset_keys] == [
        "prompts",
        "activations",
        "ranking",
        "circuit",
        "evaluation",
    ]
    program = "import sys, pipelines.cli, pipelines.assets as a; a.definitions(a.Audit.read(sys.argv[1]))\n"
    program += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, path], check=False).returncode == 0
