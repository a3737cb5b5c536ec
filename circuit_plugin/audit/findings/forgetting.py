"""`circuits forget`: findings are set aside in the store, from where they can be brought back."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ...files import sizes, write_bytes, write_text
from ...graph.storage import check_format, reading, stamp
from .finding import Finding

if TYPE_CHECKING:
    from .history import History


def absent_findings(history: History) -> list[Finding]:
    """Those that could be forgotten, as "gone" or "unknown". Folders with new stamps are read, to tell which."""
    found = []
    for finding in history.known:
        if finding.is_absent and not history.whereabouts.is_still_there(finding):
            state = "gone" if history.whereabouts.is_gone(finding) else "unknown"
            found.append(finding.model_copy(update={"state": state}))
    return found


def damaged_files(history: History) -> list[Path]:
    sound = {history.path_of(finding).name for finding in history.stored.values()}
    names = [name for name in sizes(history.folder) if name.endswith(".json") and name not in sound]
    return [history.folder / name for name in names] if history.has_damaged_files else []


def forget(history: History, findings: list[Finding], damaged: list[Path]) -> None:
    """All are saved in one file before the first is deleted, so that a kill loses none."""
    stored = [json.loads(history.stored[finding.key].to_json()) for finding in findings]
    if stored:
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.json"
        write_text(_folder(history) / name, json.dumps({**stamp("forgotten"), "findings": stored}))
    for finding in findings:
        history.path_of(finding).unlink(missing_ok=True)
    for path in damaged:
        path.rename(path.with_suffix(".damaged"))


def last_forgotten(history: History) -> tuple[Path, list[Finding]]:
    names = [name for name in sizes(_folder(history)) if name.endswith(".json")]
    if not names:
        raise InputError(f"Nothing was forgotten in {history.audit.output}, so there is nothing to undo.")
    path = _folder(history) / max(names)
    with reading("list of forgotten findings", path):
        check_format("forgotten", stored := json.loads(path.read_bytes()))
        return path, [Finding.from_dict(finding) for finding in stored["findings"]]


def undo(history: History) -> None:
    """Bring back what was forgotten last. A finding that has been made anew since then stays, with the older date."""
    path, findings = last_forgotten(history)
    for finding in findings:
        kept = history.stored.get(finding.key, finding).model_copy(update={"first_audited": finding.first_audited})
        write_bytes(history.path_of(finding), kept.to_json())
    path.unlink()


def _folder(history: History) -> Path:
    return history.audit.store.folder / "forgotten"
