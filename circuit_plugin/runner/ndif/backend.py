"""One request, by nnsight's protocol, with the deadlines that its own backend lacks."""

from __future__ import annotations

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx
import websocket
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError
from nnsight.schema.response import Status

from ...engine.nnsight_internals import remote_environment, serialised_request
from ...errors import InputError
from ..batching import OUT_OF_MEMORY
from .server import Server

CONNECT_SECONDS, POLL_SECONDS = 20, 0.1


class RequestError(InputError):
    """`kind` is "lost", "memory", "time" or "refused". The text never holds the key."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


class Backend(RemoteBackend):
    def __init__(self, model: Any, server: Server, patience: float) -> None:
        """`patience` is the seconds for which a running request may be silent."""
        super().__init__(model.to_model_key(), server.host, server.key, remote_environment(model))
        self.server, self.patience = server, patience
        self.api_key: str = self.api_key.strip()
        self.verbose = self.display.enabled = False
        self.received, self.upload_seconds = 0, 0.0

    def request(self, request: Any, tracer: Any) -> Any:
        blob = serialised_request(self, tracer)
        try:
            return self._exchange(request, blob)
        except (RemoteError, OSError, ValueError, websocket.WebSocketException, httpx.HTTPError) as error:
            kind, text = self._explain(error)
        # Raised out here, with no chain: a server that dislikes a key repeats it in its answer.
        raise RequestError(kind, text)

    def finalize(self, content: bytes) -> Any:
        self.received += len(content)
        return super().finalize(content)

    def _exchange(self, request: Any, blob: bytes) -> Any:
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise RequestError("refused", "The API key has characters that no key has. Copy it again.")
        header = {"ndif-api-key": self.api_key} if self.api_key else None
        connection = websocket.create_connection(f"{self.ws_host}/subscribe", CONNECT_SECONDS, header=header)
        sender = ThreadPoolExecutor(1)
        try:
            request.session_id = json.loads(connection.recv())["session_id"]
            # The server drops a socket that does not answer its pings, so this thread listens during the upload.
            return self._listen(connection, sender.submit(self.send, request, blob))
        finally:
            sender.shutdown(wait=False)
            connection.shutdown()

    def _listen(self, connection: Any, upload: Future[Any]) -> Any:
        """Pings keep a socket's own timeout from ever expiring, so the deadline is kept here."""
        heard, allowed = time.monotonic(), self.server.queue
        connection.settimeout(POLL_SECONDS)
        while time.monotonic() - heard < allowed:
            if not upload.done():
                heard = time.monotonic()
            elif error := upload.exception():
                raise error
            try:
                kind, content = connection.recv_data(control_frame=True)
            except websocket.WebSocketTimeoutException:
                continue
            if kind == websocket.ABNF.OPCODE_CLOSE:
                raise ConnectionError("it closed the connection")
            if kind in (websocket.ABNF.OPCODE_TEXT, websocket.ABNF.OPCODE_BINARY):
                response = self.parse(content if kind == websocket.ABNF.OPCODE_BINARY else content.decode())
                result, heard = self.handle(response), time.monotonic()
                if response.status == Status.COMPLETED:
                    return result
                if response.status != Status.LOG:
                    allowed = self.patience if response.status == Status.RUNNING else self.server.queue
        raise websocket.WebSocketTimeoutException

    def send(self, request: Any, blob: bytes) -> Any:
        start = time.monotonic()
        result = super().send(request, blob)
        self.upload_seconds = time.monotonic() - start
        return result

    def _explain(self, error: Exception) -> tuple[str, str]:
        """NDIF reports every failure as text, so its kind is read from NDIF's own wording."""
        text = (str(error).replace(self.api_key, "<key>") if self.api_key else str(error)).strip()
        last = text.splitlines()[-1] if text else type(error).__name__
        status = getattr(getattr(error.__cause__, "response", error), "status_code", None)
        if status in (401, 403) or "API key" in text:
            fault = "refused the API key" if self.api_key else "needs an API key"
            return "refused", f"{self.host} {fault}. Set NDIF_API_KEY to a key for it. It said: {last}"
        if isinstance(error, websocket.WebSocketTimeoutException):
            return "lost", f"{self.host} fell silent"
        if status is not None and status < 500 and status != 429:
            return "refused", f"{self.host} refused the request, with HTTP {status}: {last[:300]}"
        if not isinstance(error, RemoteError) or error.__cause__ is not None:
            return "lost", f"{self.host} cannot be reached ({last[:200]})"
        if text.startswith("Could not deploy"):
            return "refused", f"The model is not deployed on {self.host}. Choose one that is. It said: {text}"
        if any(words in text for words in (*OUT_OF_MEMORY, "MemoryError")):
            return "memory", f"{self.host} ran out of memory"
        if "exceeded the execution timeout" in text:
            return "time", f"{self.host} stopped a request at its time limit"
        if "try again" in text.lower() or "preempted" in text:
            return "lost", f"{self.host} dropped a request ({last[:200]})"
        return "refused", f"The request failed on {self.host}:\n{text[-2000:]}"
