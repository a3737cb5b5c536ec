"""An NDIF server's address, and how patient to be with it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace

from ...errors import InputError, positive, whole_number


@dataclass(frozen=True)
class Server:
    host: str | None = None
    """The default is nnsight's: NDIF_HOST, or else the public service."""
    key: str | None = field(default=None, repr=False)
    """The default is nnsight's: NDIF_API_KEY, or else the key that it has saved."""
    seconds: float = 30.0
    """A request stops at the first chance after this long, and the next one goes on."""
    silence: float = 60.0
    """A running request that is silent this much longer counts as lost. This doubles with each try."""
    queue: float = 1800.0
    """So does one that waits this long, without news, to start."""
    retries: int = 5

    def __post_init__(self) -> None:
        for name in ("seconds", "silence", "queue"):
            positive(name, getattr(self, name))
        whole_number("retries", self.retries, least=0)
        if self.host is not None and not str(self.host).startswith(("http://", "https://")):
            raise InputError(
                "The server's address, or NDIF_HOST, does not start with http:// or https://. Give it in full."
            )

    @classmethod
    def of(cls, remote: bool | str | Server) -> Server:
        if not isinstance(remote, bool | str | Server):
            raise InputError(f"remote is a {type(remote).__name__}. Give True, an address or a Server.")
        given = remote if isinstance(remote, Server) else cls(remote if isinstance(remote, str) else None)
        # nnsight reads these only when it is imported.
        host, key = given.host or os.environ.get("NDIF_HOST"), given.key or os.environ.get("NDIF_API_KEY")
        return replace(given, host=host.rstrip("/") if host else None, key=key)
