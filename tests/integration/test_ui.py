"""`circuits ui`: the real web server and daemon, and a real browser."""

import json
import re
import shutil
import socket

import dagster as dg
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import circuit_plugin as cp
from pipelines.definitions import audit_definitions
from pipelines.instance import NO_TELEMETRY
from pipelines.names import QUIET
from pipelines.verdicts import COPY_JOB

import servers
from processes import CIRCUITS, free_port, wait_until

pytestmark = pytest.mark.integration


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Ui:
    def __init__(self, processes, **keys):
        self.folder, port = processes.folder, free_port()
        keys = {"checkpoints": ["training/step-*"], "tasks": ["pairs.csv"], "methods": ["eap"], "edges": 4} | keys
        (self.folder / "audit.toml").write_text("".join(f"{key} = {json.dumps(x)}\n" for key, x in keys.items()))
        self.url = f"http://127.0.0.1:{port}"
        self.process = processes.start(CIRCUITS, "ui", "audit.toml", "--port", port, ready=self.url)
        wait_until(lambda: is_listening(port), self.process.log)  # Dagster logs its address before it listens.

    def runs(self):
        """Each run's checkpoint, status and cause, oldest first."""
        with dg.DagsterInstance.from_config(str(self.folder / "runs/_dagster")) as instance:
            runs = [run for run in instance.get_runs(ascending=True) if run.job_name != COPY_JOB]
        causes = [next((x for x in ("sensor", "schedule") if f"dagster/{x}_name" in run.tags), "user") for run in runs]
        return [(x.tags["dagster/partition/checkpoint"], x.status.value, y) for x, y in zip(runs, causes, strict=True)]

    def audited(self, count):
        """Waits for this many runs to succeed, and gives the history's statuses."""
        wait_until(lambda: [run[1] for run in self.runs()].count("SUCCESS") >= count, self.process.log)
        return pq.read_table(self.folder / "runs/history.parquet")["status"].to_pylist()


def test_clicks_backfill_the_assets_and_the_schedule_audits_what_is_new(processes, page, saved):
    shutil.copytree(saved / "seed-1", processes.folder / "training/step-10")
    ui = Ui(processes, watch=False)
    page.goto(f"{ui.url}/asset-groups/circuits")
    page.get_by_role("button", name=re.compile("Materialize all")).click(timeout=120_000)
    dialog = page.get_by_role("dialog")
    for dimension in range(2):
        dialog.get_by_role("button", name="All", exact=True).nth(dimension).click()
    dialog.get_by_role("button", name=re.compile("Launch backfill")).click()
    assert len(ui.audited(2)) == 2 and [cause for _, _, cause in ui.runs()] == ["user"] * 2
    assert "already running" in processes.run(CIRCUITS, "ui", "audit.toml", "--port", free_port()).stderr

    processes.kill(ui.process)
    for name in ("step-2", "step-3"):
        shutil.copytree(saved / "noisy", ui.folder / "training" / name)
    ui = Ui(processes, watch=False, schedule="* * * * *")
    # A backfill keeps no order, so the schedule may also redo a finding that was made before its baseline's.
    wait_until(lambda: ("training_step-2", "SUCCESS", "schedule") in ui.runs(), ui.process.log)
    assert ui.audited(3)[:2] == ["baseline", "stable"]


def test_the_sensor_audits_new_folders_and_hub_revisions_unasked(processes, page, saved):
    hub = servers.Hub()
    hub.push("step2", saved / "noisy")
    with servers.serving(hub) as address:
        processes.environment |= {"HF_ENDPOINT": address, "HF_HUB_ETAG_TIMEOUT": "10"}
        ui = Ui(processes, checkpoints=["training/step-*", "team/model@step*"])
        wait_until(lambda: "STARTED" in [run[1] for run in ui.runs()], ui.process.log)
        processes.kill(ui.process)  # Its run holds the pool's only slot.
        ui = Ui(processes, checkpoints=["training/step-*", "team/model@step*"])
        assert ui.audited(2) == ["baseline", "stable"]
        hub.push("step10", saved / "moved")
        shutil.copytree(saved / "lost", ui.folder / "training/step-3")
        statuses = wait_until(lambda: len(found := ui.audited(4)) == 4 and found, ui.process.log)
    assert statuses == ["baseline", "behaviour lost", "stable", "different circuit"]
    assert {cause for _, _, cause in ui.runs()} == {"sensor"}
    page.goto(f"{ui.url}/assets/drift?view=checks")
    expect(page.get_by_text("distinct_weights").first).to_be_visible(timeout=60_000)


def test_the_ui_starts_with_what_was_found_while_it_was_stopped(processes, page, saved):
    """With the sensor off, and by a script, which tells no instance of its findings."""
    path, second = processes.folder / "audit.toml", processes.folder / "training/step-2"
    shutil.copytree(saved / "noisy", second)
    path.write_text(
        'checkpoints = ["training/step-*"]\ntasks = ["pairs.csv"]\nmethods = ["eap"]\nedges = 4\nreports = false'
    )
    (home := processes.folder / "runs/_dagster").mkdir(parents=True)
    with dg.DagsterInstance.local_temp(str(home), overrides=NO_TELEMETRY) as instance:
        instance.add_dynamic_partitions("checkpoints", ["training_step-1", "training_step-2"])
        job = audit_definitions(path).resolve_job_def("audit")
        runs = [job.execute_in_process(QUIET, instance, f"training_step-{step}|pairs") for step in (1, 2)]
    assert [check.passed for check in runs[1].get_asset_check_evaluations()] == [True] * 4
    shutil.copytree(saved / "lost", second, dirs_exist_ok=True)
    cp.Audit.read(path).partition("training_step-2", "pairs").drift()

    ui = Ui(processes, watch=False, reports=False)
    page.goto(f"{ui.url}/asset-groups/circuits")  # Until the definitions are loaded, an asset's page has no checks.
    expect(page.get_by_role("button", name=re.compile("Materialize all"))).to_be_visible(timeout=120_000)
    page.goto(f"{ui.url}/assets/drift?view=partitions&partition=training_step-2|pairs")
    expect(page.get_by_text("behaviour lost").first).to_be_visible(timeout=30_000)
    page.goto(f"{ui.url}/assets/drift?view=checks")
    for check, shown in {"behaviour": "Failed", "faithfulness": "Skipped", "circuit": "Skipped"}.items():
        expect(page.locator("body")).to_contain_text(re.compile(rf"{check}\s*{shown}"), timeout=30_000)
