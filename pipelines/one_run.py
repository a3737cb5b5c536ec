"""One run of an audit's job. `python -m pipelines.one_run KEY ASSET...` sends its steps to the Celery workers.

Such runs overlap, so each needs a process: two in one process can deadlock, as each sets up Python's logging anew.
"""

import json
import subprocess
import sys

import dagster as dg

from .assets import OWN_OVERVIEW
from .dagster_internals import take_turns_at_the_pool
from .definitions import worker_job
from .names import QUIET

TAGS = {OWN_OVERVIEW: "true"}
ENDED_EARLY = "The run ended early. Run the audit again."


def run_here(job: dg.JobDefinition, instance: dg.DagsterInstance, key: str) -> str | None:
    """Gives the reason if the run fails."""
    return _reason(job.execute_in_process(QUIET, instance, partition_key=key, raise_on_error=False, tags=TAGS))


def run_on_workers(key: str, assets: list[dg.AssetKey]) -> str | None:
    """Likewise, after `enter_instance`."""
    command = [sys.executable, "-m", __name__, key, *(asset.to_user_string() for asset in assets)]
    ended = subprocess.run(command, stdout=subprocess.PIPE)
    return ENDED_EARLY if ended.returncode else json.loads(ended.stdout.splitlines()[-1])


def _reason(result: dg.ExecuteInProcessResult | dg.JobExecutionResult) -> str | None:
    reasons = []
    for event in result.get_step_failure_events():
        data = event.step_failure_data
        error = data.error and (data.error.cause or data.error).message
        reasons.append((data.user_failure_data and data.user_failure_data.description) or error or "")
    return None if result.success else "\n".join(reasons).strip() or ENDED_EARLY


def _main(key: str, *assets: str) -> None:
    job, chosen = dg.reconstructable(worker_job), [dg.AssetKey.from_user_string(asset) for asset in assets]
    with dg.DagsterInstance.get() as instance:
        take_turns_at_the_pool(instance)
        with dg.execute_job(job, instance, QUIET, {"dagster/partition": key, **TAGS}, asset_selection=chosen) as result:
            print(json.dumps(_reason(result)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
