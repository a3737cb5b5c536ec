"""Every use of a part of Dagster that it does not mark as public. tests/test_internals.py names each."""

from pathlib import Path

import dagster as dg
from filelock import FileLock


def take_turns_at_the_pool(instance: dg.DagsterInstance) -> None:
    """On SQLite, Dagster looks for a free slot and takes it in two steps. Runs that start together would share one."""
    storage, lock = instance.event_log_storage, FileLock(Path(instance.root_directory, "pool.lock"))
    for name in ("claim_concurrency_slot", "free_concurrency_slot_for_step"):
        setattr(storage, name, lock(getattr(storage, name)))
