"""The Dagster definitions, and what the sensor and the schedule ask for."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("dagster")

import dagster as dg

import circuit_plugin as cp
from circuit_plugin.audit.sources import folders
from pipelines.automation import ABANDONED_SECONDS
from pipelines.definitions import audit_definitions
from pipelines.instance import own_home


class Daemon:
    """Ticks by hand, with a clock that can be moved on."""

    def __init__(self, instance, monkeypatch):
        self.instance, self.monkeypatch = instance, monkeypatch
        self.definitions = audit_definitions("audit.toml")

    def tick(self, after=60, kind="sensor"):
        self.monkeypatch.setattr(folders, "time", type("Clock", (), {"time": lambda: time.time() + after}))
        if kind == "sensor":
            result = self.definitions.resolve_sensor_def("new_checkpoints")(dg.build_sensor_context(self.instance))
        else:
            result = self.definitions.resolve_schedule_def("scheduled_audit")(dg.build_schedule_context(self.instance))
        self.answers = list(result)
        return [x.partition_key.partition("|")[0] for x in self.answers if isinstance(x, dg.RunRequest)]

    def run(self):
        job = self.definitions.resolve_job_def("audit")
        options = {"instance": self.instance, "raise_on_error": False}
        return [job.execute_in_process(partition_key=x.partition_key, tags=x.tags, **options) for x in self.answers]


@pytest.fixture
def daemon(project, monkeypatch):
    project.write(schedule="0 3 * * *")
    with dg.instance_for_test() as instance:
        yield Daemon(instance, monkeypatch)


def test_the_sensor_asks_once_for_each_new_or_changed_checkpoint_in_numeric_order(project, daemon):
    assert daemon.tick(after=0) == [] and "still being written" in daemon.answers[0].skip_message
    assert daemon.tick() == ["training_step-2", "training_step-10"]
    assert all(result.success for result in daemon.run())
    assert daemon.tick() == daemon.tick(kind="schedule") == []
    for kind in ("lost", "seed-1"):
        project.put(kind, "step-10")
        assert daemon.tick() == ["training_step-10"]
        daemon.run()
        assert daemon.tick() == []
    project.put("noisy", "step-1")
    assert daemon.tick() == ["training_step-1"]
    daemon.run()
    assert daemon.tick() == ["training_step-2", "training_step-10"]  # They have a new baseline.
    daemon.run()
    assert daemon.tick() == []


def test_the_sensor_waits_for_a_whole_folder_and_the_schedule_tries_failures_again(project, daemon):
    shutil.rmtree("training/step-10")
    weights = Path("training/step-2/model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1000])
    assert daemon.tick() == [] and "half written" in daemon.answers[0].skip_message
    assert daemon.tick(after=ABANDONED_SECONDS + 1) == ["training_step-2"] and not daemon.run()[0].success
    assert daemon.tick(after=ABANDONED_SECONDS + 1) == []
    assert daemon.tick(after=ABANDONED_SECONDS + 1, kind="schedule") == ["training_step-2"]
    weights.write_bytes(whole)
    for path in Path("training/step-2").glob("tokenizer*"):
        path.unlink()
    assert daemon.tick() == [] and "no tokenizer yet" in daemon.answers[0].skip_message
    project.write(tokenizer=str(project.saved / "seed-0"))
    assert daemon.tick() == ["training_step-2"] and daemon.run()[0].success


def test_a_run_reports_checks_figures_and_data_versions(project, daemon):
    project.put("moved", "step-10")
    daemon.tick()
    first, second = daemon.run()
    checks = {x.check_name: (x.passed, x.severity.value) for x in second.get_asset_check_evaluations()}
    assert checks == {
        "behaviour": (True, "ERROR"),
        "faithfulness": (False, "ERROR"),
        "circuit": (False, "WARN"),
        "distinct_weights": (True, "ERROR"),
    }
    made = [
        {x.asset_key.path[0]: x.materialization for x in run.get_asset_materialization_events()}
        for run in (first, second)
    ]
    assert list(made[0]) == ["prompts", "activations", "ranking", "circuit", "evaluation", "drift"]
    assert made[0]["evaluation"].metadata["eap faithfulness"].value == pytest.approx(1, abs=0.05)
    assert made[1]["drift"].metadata["eap status"].value == "different circuit"
    same = [name for name in made[0] if len({run[name].tags["dagster/data_version"] for run in made}) == 1]
    assert same == ["prompts"]


def test_a_check_that_was_not_judged_is_not_passed(project, daemon):
    project.put("lost", "step-10")
    daemon.tick()
    baseline, lost = ({x.check_name: x.passed for x in run.get_asset_check_evaluations()} for run in daemon.run())
    assert baseline == {"distinct_weights": True} and lost == {"behaviour": False, "distinct_weights": True}


def shown(instance, checkpoint):
    """The status that Dagster shows, and whether it shows the behaviour check as passed."""
    only = dg.AssetRecordsFilter(dg.AssetKey("drift"), asset_partitions=[f"{checkpoint}|pairs"])
    status = instance.fetch_materializations(only, limit=1).records[0].asset_materialization.metadata["eap status"]
    check = dg.AssetCheckKey(dg.AssetKey("drift"), "behaviour")
    executions = instance.event_log_storage.get_asset_check_execution_history(check, limit=100)
    return status.value, next(x.evaluation.passed for x in executions if x.partition == f"{checkpoint}|pairs")


def test_the_sensor_corrects_what_another_process_has_audited_since(project, daemon):
    daemon.tick()
    daemon.run()
    assert shown(daemon.instance, "training_step-10") == ("stable", True)
    project.put("lost", "step-10")
    assert daemon.tick(after=0) == [] and shown(daemon.instance, "training_step-10") == ("not audited", False)
    project.run(1)
    assert daemon.tick() == ["training_step-10"]  # for the assets before the verdict
    assert shown(daemon.instance, "training_step-10") == ("behaviour lost", False)
    daemon.run()
    assert daemon.tick() == [] and daemon.answers[0].skip_message == "Nothing is new."


def test_the_commands_correct_the_uis_own_instance_without_any_sensor(project, circuits, monkeypatch):
    (home := own_home(cp.Audit.read("audit.toml"))).mkdir(parents=True)
    with dg.instance_for_test(temp_dir=str(home), set_dagster_home=False) as instance:
        (daemon := Daemon(instance, monkeypatch)).tick()
        daemon.run()
        project.put("lost", "step-10")
        project.run(1)
        assert shown(instance, "training_step-10") == ("behaviour lost", False)
        shutil.rmtree("training/step-2")
        circuits("forget audit.toml")
        assert shown(instance, "training_step-10") == ("not audited", False)


def test_the_sensor_names_what_is_not_audited_and_asks_again_once_a_new_baseline_is_accepted(project, daemon, circuits):
    daemon.tick()
    daemon.run()
    shutil.rmtree("training/step-2")
    project.write(seed=1)
    assert daemon.tick() == ["training_step-10"] and not daemon.run()[0].success
    assert daemon.tick() == [] and "can no longer be measured" in daemon.answers[0].skip_message
    circuits("forget audit.toml")
    assert daemon.tick() == ["training_step-10"] and daemon.run()[0].success


def test_the_definitions_merge_with_a_teams_own(project):
    @dg.asset
    def prompts():
        return 1

    own = dg.Definitions(assets=[prompts], executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(own, audit_definitions("audit.toml", "a"), audit_definitions("audit.toml", "b"))
    dg.Definitions.validate_loadable(merged)
    assert len(merged.resolve_all_asset_keys()) == 13


def test_dagsters_own_command_loads_them_without_torch(project):
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, "-m", "dagster", "asset", "list", "-m", "pipelines.definitions"]
    listed = subprocess.run(command, env={**os.environ, "CIRCUITS_AUDIT": "audit.toml"}, capture_output=True, text=True)
    assert listed.returncode == 0 and "drift" in listed.stdout.split(), listed.stderr
