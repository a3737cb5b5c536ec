"""The long-running processes: Dagster's UI with its daemon, and a Celery worker."""

import os
import runpy
import socket
import sys
import warnings

import dagster as dg
from filelock import FileLock, Timeout

from circuit_plugin import Audit, InputError
from circuit_plugin.audit.reports import write_overview
from circuit_plugin.files import make_folder

from .automation import REQUEST
from .definitions import audit_definitions, celery_addresses
from .instance import enter_instance, own_home
from .names import Names
from .pages import ADDRESS_VARIABLE, serve_pages
from .verdicts import correct_verdicts

HOST = "127.0.0.1"
UNFINISHED = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


def serve_ui(audit: Audit, port: int) -> None:
    audit_definitions(audit.path)
    with socket.socket() as probe:
        if probe.connect_ex((HOST, port)) == 0:
            raise InputError(f"Port {port} is in use. Choose another with --port.")
    make_folder(audit.output)
    home = enter_instance(audit)
    try:
        lock = FileLock(make_folder(home) / "circuits-ui.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"`circuits ui` is already running on {home}. Use that one, or stop it.") from None
    with lock:
        with dg.DagsterInstance.get() as instance:
            Names(audit).register(instance, audit)
            if home == own_home(audit):
                _end_interrupted_runs(instance)
            correct_verdicts(Names(audit), instance, audit.history())
        if audit.settings.reports:
            write_overview(audit)
        if ADDRESS_VARIABLE not in os.environ:
            os.environ[ADDRESS_VARIABLE] = serve_pages(audit.output, HOST, port + 1)
        print(f"The audit's overview is at {os.environ[ADDRESS_VARIABLE]}", flush=True)
        warnings.simplefilter("ignore", dg.SupersessionWarning)  # Its successor, `dg dev`, is another package.
        where = ["--module-name", "pipelines.definitions", "--working-directory", str(home)]
        _run_module("dagster", "dev", *where, "--host", HOST, "--port", str(port))


def serve_worker(audit: Audit, name: str | None) -> None:
    addresses = celery_addresses(audit)
    enter_instance(audit)
    os.environ.update(CELERY_BROKER_URL=addresses["broker"], CELERY_RESULT_BACKEND=addresses["backend"])
    # A new process for each step gives its model's memory back, so the pool limits the models that are loaded.
    one_step = ["--concurrency", "1", "--max-tasks-per-child", "1", "--prefetch-multiplier", "1"]
    named = ["--hostname", name or f"{os.getpid()}@%h"]
    _run_module("celery", "--app", "dagster_celery.app", "worker", *one_step, *named, "--loglevel", "info")


def _end_interrupted_runs(instance: dg.DagsterInstance) -> None:
    """Runs that died with an earlier UI would hold the pool for ever. The sensor asks for them again."""
    for run in instance.get_runs(dg.RunsFilter(statuses=UNFINISHED)):
        instance.add_run_tags(run.run_id, {REQUEST: "interrupted"})
        instance.report_run_failed(run, "The UI was stopped during this run.")
        instance.event_log_storage.free_concurrency_slots_for_run(run.run_id)


def _run_module(module: str, *arguments: str) -> None:
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")
