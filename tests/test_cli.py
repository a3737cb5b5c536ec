"""The commands, on a small model with a planted circuit."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import circuit_plugin as cp
from circuit_plugin.tasks.encoding import usable_task
from pipelines.cli import main

import planted
import tiny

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
        "discover --model training/step-2 --task flawed.csv --skip-unusable --edges 4 --effort 0.1 --out run"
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
        ("discover --model training/step-2 --task flawed.csv --out run", "row 26"),
        (f"evaluate {ON} --circuit absent.json", "Cannot read absent.json"),
        ("prune absent.toml", "Cannot read absent.toml"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(circuits, command, message):
    code, out, err = circuits(command)
    assert code == 2 and message in err and "Traceback" not in err and not out


def test_check_shows_tokens_rows_behaviour_and_cost(circuits):
    code, out, _ = circuits("check --model training/step-2 --task flawed.csv")
    assert code == 2
    for text in (
        "<s>| ",
        "Row 26 is unusable",
        "[bold]",
        "95% interval",
        "clean 100.0%",
        "present",
        "110 edges",
        "Cache",
    ):
        assert text in out
    code, out, _ = circuits(f"check {ON} --no-weights --json")
    assert code == 0 and json.loads(out)["behaviour"] is None and json.loads(out)["usable"] == 24


def write_rows(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def planted_rows(count=24, seed=0):
    names = ("clean", "corrupted", "answer", "wrong_answer")
    return [{name: getattr(pair, name) for name in names} for pair in planted.task(count, seed)]


def test_check_tells_beating_the_wrong_answer_from_being_the_top_token(circuits):
    # The model names the first word. In half of these rows that is neither the answer nor the wrong one.
    rows, model = planted_rows(8), cp.load("training/step-2")
    for row in rows[:4]:
        ids = model.tokenizer("<s>" + row["clean"], return_tensors="pt").input_ids
        logits = model.module(ids).logits[0, -1]
        by_logit = sorted([" so", " at"], key=lambda word: -logits[model.tokenizer(word).input_ids[0]].item())
        row["answer"], row["wrong_answer"] = by_logit
    write_rows("half.jsonl", rows)
    out = circuits("check --model training/step-2 --task half.jsonl")[1]
    lines = {" ".join(line.split()).partition(" corrupted")[0] for line in out.splitlines()}
    assert {"Answer beats wrong answer clean 100.0%", "Answer is top token clean 50.0%"} <= lines


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("metric", ["logit_diff", "kl"])
def test_one_prompt_shows_no_behaviour_however_often_it_is_given(circuits, copies, metric):
    write_rows("one.jsonl", planted_rows(1) * copies)
    command = f"check --model training/step-2 --task one.jsonl --metric {metric}"
    found, out = json.loads(circuits(f"{command} --json")[1])["behaviour"], circuits(command)[1]
    assert (found["gap_interval"], found["present"]) == (None, None) and "no interval" in out and "UNKNOWN" in out


def test_check_fails_a_task_that_cannot_be_split(circuits):
    write_rows("tied.jsonl", [{**row, "corrupted": " Sam so so"} for row in planted_rows()])
    on = "--model training/step-2 --task tied.jsonl"
    code, out, _ = circuits(f"check {on} --no-weights")
    assert code == 2 and "Cannot hold out" in out and "Cannot hold out" in circuits(f"discover {on} --out run")[2]
    assert circuits(f"check {on} --no-weights --split-by clean")[0] == 0


def test_check_shows_whole_characters_and_the_bytes_that_are_scored(circuits):
    write_rows("cat.jsonl", [{"clean": " Mary 中\n", "answer": "猫"}])
    out = circuits("check --model training/step-2 --task cat.jsonl --no-weights")[1]
    assert r"<s>| Mary| |中(3)|\n|\xe7\x8c(2)" in out and r"'\xe7' then '\x8c' then '\xab', which is '猫'" in out


def test_with_unusable_rows_the_commands_split_is_pythons(circuits):
    rows = planted_rows()
    for row in rows[2:12:3]:
        row["corrupted"] = row["clean"]
    write_rows("some.jsonl", rows)
    on = "--model training/step-2 --task some.jsonl"
    found = json.loads(circuits(f"discover {on} --skip-unusable --method eap --edges 4 --out run --json")[1])
    model, (train, test) = cp.load("training/step-2"), cp.load_task("some.jsonl", skip_unusable=True).split()
    expected = cp.evaluate(model, test, cp.discover(model, train, "eap").top(4))
    assert (found["kl"], found["pairs"], found["skipped"]) == (expected.kl, expected.pairs, 4)
    assert json.loads(circuits(f"evaluate {on} --circuit run/circuit.json --json")[1])["kl"] == expected.kl


def test_a_circuit_that_was_found_on_a_split_of_the_usable_rows_keeps_its_held_out_pairs(circuits):
    model = cp.load("training/step-2")
    train, test = usable_task(cp.load_task("flawed.csv", skip_unusable=True), model.tokenizer, model.config).split()
    cp.discover(model, train, "eap").top(4).save("audited.json")
    out = circuits("evaluate --model training/step-2 --task flawed.csv --circuit audited.json")[1]
    assert f"{len(test)} held-out pairs" in out


def test_later_commands_read_the_task_as_discovery_did(circuits):
    rows = [{**row, "hard": row["clean"].replace(row["answer"][0], " Sam")} for row in planted_rows()]
    for name in ("mine.jsonl", "renamed.jsonl"):
        write_rows(name, rows)
    options = "--column corrupted=hard --no-bos --metric prob_diff --exact-answers --seed 3"
    on = "--model training/step-2 --task mine.jsonl"
    found = json.loads(circuits(f"discover {on} {options} --method eap --edges 4 --out run --json")[1])
    for task in (on, on.replace("mine", "renamed")):
        again = json.loads(circuits(f"evaluate {task} --circuit run/circuit.json --json")[1])
        assert (again["metric"], again["pairs"], again["differences"]) == (found["metric"], found["pairs"], [])
    assert circuits(f"report run {on}")[0] == 0
    assert cp.Study.load("run/study.json").data["result"]["metric"] == found["metric"]
    given = json.loads(circuits(f"evaluate {on} --circuit run/circuit.json --bos --metric kl --json")[1])
    assert (given["metric_name"], given["provenance"]["bos"]) == ("kl", "one BOS first")
    planted.write_pairs(Path("other.csv"), 6, seed=5)
    other = json.loads(
        circuits("evaluate --model training/step-2 --task other.csv --circuit run/circuit.json --json")[1]
    )
    assert (other["metric_name"], other["provenance"]["bos"]) == ("logit_diff", "none added")


def test_generated_pairs_are_generated_again_as_they_were(circuits):
    lines = ['templates = [" {who} {a} {b}"]', 'answer = "{who}"', 'slots = { who = "names", a = "all", b = "all" }']
    lines += ['corruptions = { verb = { a = "all" }, name = { who = "names" } }']
    Path("made.toml").write_text("\n".join([*lines, f"words = {{ names = {planted.NAMES}, all = {tiny.WORDS} }}"]))
    on = "--model training/step-2 --task made.toml"
    found = circuits(f"discover {on} --size 20 --seed 2 --corruption name --method eap --edges 4 --out run --json")[1]
    again = circuits(f"evaluate {on} --circuit run/circuit.json --json")[1]
    assert json.loads(again)["provenance"] == json.loads(found)["provenance"]


def test_the_pairs_that_found_a_circuit_are_left_out_even_of_an_edited_file(circuits):
    model, rows = cp.load("training/step-2"), planted_rows(10)
    cp.discover(model, cp.load_task(rows[:6]), "eap").top(4).save("found.json")
    write_rows("more.jsonl", rows[::-1])
    write_rows("same.jsonl", rows[:6])
    on = "--model training/step-2 --task"
    assert json.loads(circuits(f"evaluate --circuit found.json {on} more.jsonl --json")[1])["pairs"] == 4
    assert "left out 6 pairs used in discovery" in circuits(f"report found.json {on} more.jsonl --out page")[1]
    assert "faithfulness on 4 pairs" in circuits(f"compare found.json found.json {on} more.jsonl")[1]
    code, _, err = circuits(f"evaluate --circuit found.json {on} same.jsonl")
    assert code == 2 and "Every pair of same.jsonl helped" in err
    assert json.loads(circuits(f"evaluate --circuit found.json {on} same.jsonl --all-pairs --json")[1])["pairs"] == 6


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
