"""An audit on two Celery workers, with Redis and a stand-in for S3."""

import json
import shutil
from itertools import accumulate

import dagster as dg
import pytest
import requests

from processes import CIRCUITS

pytestmark = pytest.mark.integration

AUDIT = 'checkpoints = ["training/step-*"]\ntasks = ["pairs.csv"]\nmethods = ["eap-ig"]\nedges = 6\n'


def test_celery_equals_the_local_run_on_both_workers_and_within_the_pool(processes, saved):
    folder = processes.folder
    shutil.copytree(saved / "moved", folder / "training/step-2")
    requests.put(f"{processes.s3()}/audits", timeout=30).raise_for_status()
    processes.environment["BROKER"] = processes.redis()
    (folder / "local.toml").write_text(AUDIT)
    (folder / "celery.toml").write_text(f'output = "s3://audits/runs"\n{AUDIT}[celery]\nbroker = "$BROKER"')
    workers = [processes.start(CIRCUITS, "worker", "celery.toml", "--name", name, ready="ready.") for name in "ab"]

    local, spread = (processes.run(CIRCUITS, "audit", name, "--json") for name in ("local.toml", "celery.toml"))
    assert (local.returncode, spread.returncode) == (1, 1), spread.stderr + workers[0].log()
    results = [[x | {"first_audited": 0} for x in json.loads(run.stdout)["results"]] for run in (local, spread)]
    assert results[0] == results[1] and len(results[0]) == 2
    assert "0 of 2" in processes.run(CIRCUITS, "audit", "celery.toml").stderr
    assert "Freed 0 " not in processes.run(CIRCUITS, "prune", "celery.toml").stdout

    with dg.DagsterInstance.from_config(str(folder / ".celery-dagster")) as instance:
        logs = [entry for run in instance.get_runs() for entry in instance.all_logs(run.run_id) if entry.dagster_event]
    details = [getattr(entry.dagster_event.event_specific_data, "metadata", {}) for entry in logs]
    assert {each["Celery worker"].value for each in details if "Celery worker" in each} == {"celery@a", "celery@b"}
    change = {"STEP_START": 1, "STEP_SUCCESS": -1}
    pooled = sorted(
        (entry for entry in logs if entry.step_key not in ("prompts", "circuit")), key=lambda x: x.timestamp
    )
    assert max(accumulate(change.get(entry.dagster_event.event_type_value, 0) for entry in pooled)) == 1
