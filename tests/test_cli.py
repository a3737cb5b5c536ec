"""The commands, on a small model with a planted circuit."""

import json
import subprocess
import sys

import pytest

import circuit_plugin as cp
from pipelines.cli import main

import planted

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
    assert code == 0 and (json.loads(out)["pairs"], json.loads(out)["kl"]) == (12, expected.kl)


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
        "1 unusable row: 26",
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
        (f"discover {ON} --set size=3 --out run", "Use --size"),
        (f"report run {ON} --with mbi", "Did you mean 'mib'"),
        (f"discover {ON} --out pairs.csv", "Cannot make the folder"),
        (f"discover {ON} --edges 5 --faithfulness 0 --out run", "faithfulness is 0"),
        (f"discover {ON} --column clean --out run", "Write NAME=VALUE"),
        ("discover --model ./nowhere --task pairs.csv --out run", "no model folder ./nowhere"),
        ("discover --model training/step-2 --task uneven.csv --out run", "row 26"),
        (f"evaluate {ON} --circuit absent.json", "Cannot read absent.json"),
        ("prune absent.toml", "Cannot read absent.toml"),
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


@pytest.mark.parametrize("command", ["discover --help", f"discover {ON} --with mbi --out run", "features circuit"])
def test_help_and_mistakes_in_arguments_need_no_heavy_import(command):
    script = "from pipelines.cli import main; main()"
    ended = subprocess.run([sys.executable, "-X", "importtime", "-c", script, *command.split()], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.decode().splitlines()}
    assert ended.returncode in (0, 2) and "typer" in imported and not imported & {"numpy", "torch", "dagster"}


@pytest.mark.parametrize("command", ["audit", "ui", "worker"])
def test_without_dagster_its_commands_say_why_in_one_line(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "dagster", None)
    monkeypatch.setattr(sys, "argv", ["circuits", command, "audit.toml"])
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"`circuits {command}` needs Dagster" in line and "3.14" in line


def test_a_commands_output_is_its_result_and_nothing_else(circuits):
    command = ["-c", "from pipelines.cli import script; script()", *f"discover {ON} --method eap --out run".split()]
    ended = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "") and ended.stdout.endswith("report.html\n")
