"""Audits that are killed, and audits that run at the same time."""

import multiprocessing
import random
import shutil
import time

import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.integration

AUDIT = """
output = "{}"
checkpoints = ["training/step-*"]
tasks = ["pairs.csv"]
methods = ["eap-ig", {{name = "learned", effort = 0.1}}]
edges = 6
reports = false
"""
# Each audit is forked from a process that has done its imports, so that kills land in the work.
PROGRAM = """
import os, sys, pipelines.cli, circuit_plugin.runner.resume as progress
progress.SECONDS_BETWEEN_SAVES = 0.02
sys.stdout = sys.stderr = open(os.devnull, "w")
sys.argv = ["circuits", "audit", path]
pipelines.cli.main()
"""
IMPORTS = ["pipelines.run", "circuit_plugin.plugin.loading", "circuit_plugin.methods.learned", "torch._dynamo"]
IMPORTS += ["transformers.models.gpt2.modeling_gpt2", "transformers.pipelines", "peft"]


@pytest.fixture
def start(processes, saved, monkeypatch):
    """Starts an audit with its output in the named folder."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copytree(saved / "moved", processes.folder / "training/step-2")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTS)

    def audit(output):
        path = processes.folder / f"{output}.toml"
        if not path.exists():
            path.write_text(AUDIT.format(output))
        process = context.Process(target=exec, args=[PROGRAM, {"path": str(path)}])
        process.start()
        return process

    return audit


def finish(process, output):
    """The exit code, the history, and the bytes of every result."""
    process.join()
    table = pq.read_table(output / "history.parquet").drop_columns("first_audited")
    names = ("ranking.parquet", "circuit.json", "evaluation.json")
    files = {path.relative_to(output): path.read_bytes() for name in names for path in output.glob(f"t*/*/*/{name}")}
    assert len(files) == 12
    return process.exitcode, table.to_pylist(), files


def test_twenty_kills_at_random_moments_change_no_result(start, tmp_path):
    expected = finish(start("undisturbed"), tmp_path / "undisturbed")
    began = time.monotonic()
    assert finish(start("again"), tmp_path / "again") == expected and expected[0] == 1
    seconds, rng, killed, trial = time.monotonic() - began, random.Random(0), 0, 0
    while killed < 20:
        victim = start(output := f"killed-{(trial := trial + 1)}")
        victim.join(wait := rng.uniform(0.05, 0.95) * seconds)
        victim.kill()
        victim.join()
        killed += victim.exitcode == -9
        seconds = seconds if victim.exitcode == -9 else wait
        assert finish(start(output), tmp_path / output) == expected


def test_two_audits_at_once_leave_one_right_output(start, tmp_path):
    expected = finish(start("alone"), tmp_path / "alone")
    first, second = start("shared"), start("shared")
    first.join()
    assert finish(second, tmp_path / "shared") == finish(first, tmp_path / "shared") == expected
