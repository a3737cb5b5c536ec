"""What commands do to the folder of their results and to the terminal, when things go wrong."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import circuit_plugin as cp
from circuit_plugin.cli.run_folder import CIRCUIT_FILES, alone_in

import planted

ON = "--model training/step-2 --task pairs.csv"
RUN = f"discover {ON} --method eap --edges 4 --out run"


def results(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if not path.name.startswith(".")}


def in_a_process(command, first="pass", **options):
    script = f"{first}; from pipelines.cli import script; script()"
    return subprocess.run(
        [sys.executable, "-c", script, *command.split()], stderr=subprocess.PIPE, text=True, **options
    )


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_another_runs_results_are_replaced_only_by_force(circuits, monkeypatch):
    first, before = circuits(RUN), results()
    assert set(before) == {*CIRCUIT_FILES, "run.json"} and not Path("run/.unfinished").exists()
    planted.write_pairs(Path("other.csv"), seed=1)
    for change, named in [
        ("--model training/step-10", "its model"),
        ("--task other.csv", "its pairs"),
        ("--method eap-ig", "its method"),
        ("--edges 5", "its size"),
        ("--no-bos", "its pairs"),
        ("--metric kl", "its metric"),
    ]:
        code, _, err = circuits(f"{RUN} {change}")
        assert code == 2 and named in err and "--force" in err and results() == before
    monkeypatch.setattr(cp, "discover", None)
    assert circuits(f"{RUN} --memory 1") == first and results() == before
    assert circuits(f"{RUN} --edges 5 --force")[0] == 0
    assert json.loads(results()["evaluation.json"])["edges_asked"] == 5


@pytest.mark.parametrize("change", ["run.json", "circuit.json"])
def test_results_that_no_record_vouches_for_are_not_replaced_either(circuits, change):
    circuits(RUN)
    Path("run", change).write_text("{}")
    before = results()
    assert circuits(RUN)[0] == 2 and results() == before


def test_a_report_of_something_else_is_kept_out_of_a_runs_folder(circuits):
    circuits(RUN)
    before = results()
    for other in ("--edges 2", "--model training/step-10", "--all-pairs"):
        code, _, err = circuits(f"report run {ON} {other}")
        assert code == 2 and "another --out" in err and results() == before
    assert circuits(f"report run {ON} --with minimality")[0] == circuits(RUN)[0] == 0
    assert b"Minimality" in results()["report.html"]


def test_a_kill_during_the_report_leaves_the_old_run_whole_and_loses_no_discovery(circuits, monkeypatch):
    circuits(RUN)
    before, command = results(), f"{RUN} --method eap-ig --force"
    killer = "import os, circuit_plugin as cp; cp.study = lambda *_, **__: os.kill(os.getpid(), 9)"
    assert in_a_process(command, killer).returncode == -signal.SIGKILL and results() == before
    monkeypatch.setattr(cp, "discover", None)
    assert circuits(command)[0] == 0 and cp.Circuit.load("run/circuit.json").provenance["method"] == "eap-ig"


@pytest.mark.parametrize("last", ["run.json", "ranking.parquet", "evaluation.json"])
def test_dying_while_results_are_put_in_place_mixes_nothing(circuits, monkeypatch, last):
    circuits(RUN)
    before, move = results(), Path.replace

    def dying(source, target):
        move(source, target)
        if target == Path("run", last):
            raise SystemExit(137)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", dying)
        assert circuits(f"{RUN} --method eap-ig --force")[0] == 137
    assert not results().items() & before.items()
    monkeypatch.setattr(cp, "discover", None)
    assert circuits(f"{RUN} --method eap-ig")[0] == 0 and results().keys() == before.keys()


@pytest.mark.parametrize(
    "command",
    [
        f"{RUN} --force",
        f"features circuit {ON} --saes saes --out run",
        "features train --model training/step-2 --out run",
        "features behaviours --model training/step-2 --saes saes --texts pairs.csv --out run",
        "features shift --model training/step-2 --saes saes --train texts.csv --test texts.csv --out run",
    ],
)
def test_a_second_command_at_once_is_refused(circuits, command):
    Path("texts.csv").write_text("text,label\na,b\n")
    with alone_in(Path("run")):
        code, _, err = circuits(command)
    assert code == 2 and "Another command is writing to run" in err and not results()


def test_a_feature_circuit_replaces_another_run_only_by_force_and_then_whole(circuits):
    pytest.importorskip("sae_lens")
    Path("texts.txt").write_text("\n".join(pair.clean for pair in planted.task(64, 2)))
    training = "--texts texts.txt --layer 0 --kind m --features 32 --k 4 --steps 20"
    assert circuits(f"features train --model training/step-2 {training} --out saes")[0] == circuits(RUN)[0] == 0
    command = f"features circuit {ON} --saes saes --no-check --nodes 5 --method attribution --out run"
    assert "holds other results" in circuits(command)[2]
    assert circuits(f"{command} --force")[0] == circuits(command)[0] == 0
    assert set(results()) == {"circuit.json", "evaluation.json", "report.html", "run.json"}
    assert "differs in its nodes" in circuits(f"{command} --nodes 6")[2]


def test_a_failed_write_is_a_message_and_the_exit_code_2(circuits):
    circuits(RUN)
    before = results()
    endings = ("json", "pt", "csv", "graphml", "svg", "png")
    exports = [f"export run/ranking.parquet --out run/a.{ending}" for ending in endings]
    for command in [f"{RUN} --method eap-ig --force", "report run", *exports]:
        with files_of_at_most(300):
            code, _, err = circuits(command)
        assert code == 2 and err.startswith("Error: Cannot write run/") and len(err.splitlines()) == 1, command
        assert results() == before and not list(Path("run").rglob("*.tmp"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="There is no device that is always full.")
@pytest.mark.parametrize("form", ["", "--json"])
def test_output_that_cannot_be_written_is_the_exit_code_2_too(circuits, form):
    cp.Circuit.from_edges(planted.model(0), planted.EDGES).save("a.json")
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full, os.fdopen(writer, "w") as closed:
        for output in (full, closed):
            ended = in_a_process(f"compare a.json a.json {form}", stdout=output)
            assert ended.returncode == 2 and ended.stderr.startswith("Error: ") and "Traceback" not in ended.stderr


def test_a_crash_is_not_taken_for_a_failed_check(circuits, monkeypatch):
    monkeypatch.setattr(cp, "load_task", None)
    code, _, err = circuits(RUN)
    assert code == 2 and "Traceback" in err and "TypeError" in err


def test_control_characters_never_reach_the_terminal(circuits, monkeypatch, caplog):
    name, shown = "a\x1b]0;b\x07\x9b\u202e", r"a\x1b]0;b\x07\x9b\u202e"
    shutil.copytree("training/step-2", name)
    shutil.copy("pairs.csv", f"{name}.csv")
    for command in (
        f"discover --model {name} --task {name}.csv --method eap --edges 4 --out {name}-run",
        f"check --model {name} --task {name}.csv --no-weights",
        f"export {name}-run/circuit.json --out {name}.svg",
        f"report {name}-absent",
        f"report run {name}",
        f"report --{name}",
    ):
        printed = "".join(circuits(command)[1:])
        assert shown[:5] in printed and not set(printed) & set("\x1b\x07\x9b\u202e"), command
    monkeypatch.setattr(cp, "load_edges", lambda path: logging.getLogger("library").warning("%s", path) or sys.exit(2))
    circuits(f"compare {name} {name}")
    assert caplog.messages[-1] == shown
