"""Tell another service, once, of a failed check or of a checkpoint that could not be audited."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ..sources.settings import secret
from ..sources.store import Entry, Facts, digest
from ..sources.subject import Subject

if TYPE_CHECKING:
    from ..sources.audit_file import AuditFile
    from .finding import Finding
    from .history import History

TIMEOUT = 15


def is_unsent(audit: AuditFile, finding: Finding) -> bool:
    return bool(audit.settings.checks.webhook and finding.failed) and _check_receipt(audit, finding).facts() is None


def alert_failed_checks(history: History) -> None:
    """An alert waits for the checkpoints before its own, since one of them may turn out to be its baseline."""
    audit = history.audit
    for task in audit.task_names if audit.settings.checks.webhook else ():
        for partition in (Subject(audit, checkpoint, task) for checkpoint in audit.checkpoints.values()):
            findings = history.of(partition)
            for finding in findings:
                if finding.state == "current" and is_unsent(audit, finding):
                    reasons = " ".join([*(finding.notes[check] for check in finding.failed), *finding.role_changes])
                    text = f"{finding.checkpoint}, {task}, {finding.method}: {finding.status}. {reasons}"
                    _send(audit, _check_receipt(audit, finding), {**finding.summary(), "text": text})
            awaited = not (findings or partition.checkpoint.problem or _failure_receipt(partition).facts())
            if awaited and history.named is None:
                break


def alert_not_audited(partition: Subject, reason: str) -> None:
    if partition.audit.settings.checks.webhook:
        names = {"checkpoint": partition.checkpoint.name, "task": partition.task, "status": "not audited"}
        text = "{checkpoint}, {task}: not audited. ".format(**names) + reason
        _send(partition.audit, _failure_receipt(partition), {**names, "text": text})


def _send(audit: AuditFile, receipt: Entry, body: dict[str, Any]) -> None:
    """An alert that is not accepted stops nothing, and is sent again by the next audit."""
    import requests

    def post(_: Path) -> Facts:
        url = secret("webhook", audit.settings.checks.webhook or "")
        reply = requests.post(url, json=body, timeout=TIMEOUT, allow_redirects=False)
        if not 200 <= reply.status_code < 300:
            raise InputError(f"HTTP {reply.status_code}")
        return {"status": reply.status_code}

    try:
        receipt.ensure(post)
    except (InputError, requests.RequestException) as error:
        # The text of requests' errors holds the address, which is often a secret.
        cause = str(error) if isinstance(error, InputError) else type(error).__name__
        logging.getLogger(__name__).warning("The webhook did not get the alert on %s (%s).", body["checkpoint"], cause)


def _check_receipt(audit: AuditFile, finding: Finding) -> Entry:
    return audit.store.note("alerts", digest(finding.origin.contents, finding.task, finding.method, finding.failed))


def _failure_receipt(partition: Subject) -> Entry:
    checkpoint = partition.checkpoint
    return partition.audit.store.note("alerts", digest(checkpoint.label, checkpoint.signature, partition.task))
