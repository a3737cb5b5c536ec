"""Run an audit's assets in this process, on an embedded Dagster instance."""

from collections.abc import Iterator
from itertools import product

import dagster as dg

from circuit_plugin.errors import InputError
from circuit_plugin.files import make_folder
from circuit_plugin.methods.catalogue import method_options

from .assets import JOB, definitions
from .config import Audit
from .steps import Partition, load_task


def run_audit(audit: Audit) -> Iterator[tuple[Partition, str | None]]:
    """Yield each partition when it is done, with the reason if it failed. One failure stops no other."""
    for entry in audit.tasks.values():
        load_task(audit, entry).split(seed=audit.seed, by=audit.split_by)
    for method in audit.methods.values():
        method_options(method.source, method.options)
    try:
        job = definitions(audit).resolve_job_def(JOB)
    except dg.DagsterInvalidDefinitionError as error:
        raise InputError(f"The audit cannot be defined: {error}") from error
    make_folder(audit.output)
    quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        for checkpoint, task in product(audit.checkpoints, audit.tasks):
            key = dg.MultiPartitionKey({"checkpoint": checkpoint, "task": task})
            result = job.execute_in_process(quiet, instance, partition_key=key, raise_on_error=False)
            failures = [event.step_failure_data.error for event in result.get_step_failure_events()]
            reasons = [(error.cause or error).message.strip() for error in failures if error]
            yield Partition(audit, checkpoint, task), None if result.success else "\n".join(reasons) or "unknown"
