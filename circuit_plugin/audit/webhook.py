"""Tell another service of a failed check, once."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from .settings import secret
from .store import Entry, Facts, digest

if TYPE_CHECKING:
    from .audit import Audit
    from .finding import Finding

TIMEOUT = 15


def is_unsent(audit: Audit, finding: Finding) -> bool:
    return bool(audit.settings.checks.webhook and finding.failed) and _receipt(audit, finding).facts() is None


def alert(audit: Audit, finding: Finding) -> None:
    """An alert that is not accepted stops nothing, and is sent again by the next audit."""
    if not is_unsent(audit, finding):
        return
    import requests

    def send(_: Path) -> Facts:
        reasons = " ".join(finding.notes[check] for check in finding.failed)
        body = finding.summary()
        body["text"] = f"{finding.checkpoint}, {finding.task}, {finding.method}: {finding.status}. {reasons}"
        url = secret("webhook", audit.settings.checks.webhook or "")
        reply = requests.post(url, json=body, timeout=TIMEOUT, allow_redirects=False)
        if not 200 <= reply.status_code < 300:
            raise requests.HTTPError(response=reply)
        return {"status": reply.status_code}

    try:
        _receipt(audit, finding).ensure(send)
    except requests.RequestException as error:
        # The error's own text holds the address, which is often a secret.
        cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        logging.getLogger(__name__).warning("The webhook did not take the alert on %s (%s).", finding.checkpoint, cause)


def _receipt(audit: Audit, finding: Finding) -> Entry:
    return audit.store.note("alerts", digest(finding.origin.contents, finding.task, finding.method, finding.failed))
