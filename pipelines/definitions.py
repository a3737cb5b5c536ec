"""An audit file as Dagster definitions. Loading them does not import torch.

For Dagster's own commands, set CIRCUITS_AUDIT to the file's path and name this module:

    CIRCUITS_AUDIT=audits.toml dagster dev -m pipelines.definitions
"""

import os

import dagster as dg

from circuit_plugin import Audit, InputError
from circuit_plugin.audit.sources.settings import secret
from circuit_plugin.errors import need_extra
from circuit_plugin.files import PathLike

from .assets import assets
from .automation import schedule, sensor
from .names import Names

FILE_VARIABLE = "CIRCUITS_AUDIT"


def audit_definitions(path: PathLike, prefix: str | None = None) -> dg.Definitions:
    """The assets, checks, job, sensor and schedule. A `prefix` keeps their names apart from a team's own."""
    return definitions_for(Names(Audit.read(path), prefix))


def definitions_for(names: Names) -> dg.Definitions:
    cron = names.audit.settings.schedule
    try:
        mine = list(assets(names))
        job = dg.define_asset_job(names("audit"), mine, executor_def=_executor(names.audit))
        schedules = [schedule(names, job, cron)] if cron else []  # type: ignore[arg-type]
        return dg.Definitions(assets=mine, jobs=[job], sensors=[sensor(names, job)], schedules=schedules)  # type: ignore[arg-type]
    except dg.DagsterInvalidDefinitionError as error:
        raise InputError(f"The audit cannot be defined: {error}") from error


@dg.definitions
def defs() -> dg.Definitions:
    path = os.environ.get(FILE_VARIABLE, "audits.toml")
    # This executor also serves the Materialize button, which does not go through the job.
    return dg.Definitions.merge(audit_definitions(path), dg.Definitions(executor=_executor(Audit.read(path))))


def celery_addresses(audit: Audit) -> dict[str, str]:
    if audit.settings.celery is None:
        raise InputError(f"{audit.path.name} has no [celery] table. Add one, with the `broker`.")
    need_extra("celery", "dagster_celery", "[celery]")
    broker, backend = audit.settings.celery.broker, audit.settings.celery.backend
    return {"broker": secret("broker", broker), "backend": secret("backend", backend or broker)}


def _executor(audit: Audit) -> dg.ExecutorDefinition:
    if audit.settings.celery is None:
        return dg.in_process_executor  # A run's steps then share one load of the model.
    addresses = celery_addresses(audit)
    from dagster_celery import celery_executor

    return celery_executor.configured(addresses)


def worker_job() -> dg.JobDefinition:
    """The job, in a form that workers can load for themselves."""
    return audit_definitions(os.environ[FILE_VARIABLE]).resolve_job_def("audit")
