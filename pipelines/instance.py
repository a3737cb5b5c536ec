"""The lasting Dagster instance of `circuits ui`, and of runs on Celery."""

import json
import os
from pathlib import Path

import dagster as dg

from circuit_plugin import Audit
from circuit_plugin.audit.findings.history import History
from circuit_plugin.files import is_local, make_folder, write_text

from .definitions import FILE_VARIABLE
from .names import Names
from .verdicts import correct_verdicts

NO_TELEMETRY = {"telemetry": {"enabled": False}}


def own_home(audit: Audit) -> Path:
    return audit.output / "_dagster" if is_local(audit.output) else audit.home / f".{audit.path.stem}-dagster"


def correct_own_instance(history: History) -> None:
    """After a command has changed the history, so that the UI agrees with it, whether or not it is running."""
    if (own_home(history.audit) / "dagster.yaml").exists():
        with dg.DagsterInstance.from_config(str(own_home(history.audit))) as instance:
            correct_verdicts(Names(history.audit), instance, history)


def enter_instance(audit: Audit) -> Path:
    """Point this process and its children at the audit file, and at the user's DAGSTER_HOME or else the audit's own."""
    home = Path(os.environ.get("DAGSTER_HOME") or own_home(audit))
    if home == own_home(audit):
        # In one process a run keeps its model between steps, so it keeps its slot too. Workers do not.
        granularity = "op" if audit.settings.celery else "run"
        settings = {
            **NO_TELEMETRY,
            "nux": {"enabled": False},
            "concurrency": {"pools": {"default_limit": audit.settings.models_at_once, "granularity": granularity}},
            "run_monitoring": {"enabled": True, "free_slots_after_run_end_seconds": 60},
        }
        write_text(make_folder(home) / "dagster.yaml", json.dumps(settings, indent=1))
    os.environ.update(
        {"DAGSTER_HOME": str(home), "DAGSTER_DISABLE_TELEMETRY": "1", FILE_VARIABLE: str(audit.path)},
        PYTHONSAFEPATH="1",  # No module is taken from the working directory, which may be a checkpoint's.
    )
    return home
