"""Revisions on the Hugging Face hub, by their metadata alone."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...errors import InputError
from .folders import ADAPTER_CONFIG, MODEL_FILES, TOKENIZER_FILES, is_among

TIMEOUT = 20


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text))


class Hub:
    """The hub as one reading of an audit file sees it. Nothing is asked twice, and one request lists all of a
    repository's branches and tags."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], Any] = {}
        self._outages: dict[str, InputError] = {}

    def commits(self, repository: str, revision: str) -> dict[str, str]:
        """The commit of a revision, or of each branch and tag that matches a glob. "" is the main branch."""
        if set("*?[") & set(revision):
            found = {name: commit for name, commit in self._refs(repository).items() if fnmatchcase(name, revision)}
            if not found:
                raise InputError(f"Nor does any branch or tag of {repository} on the hub.")
            return found
        return {revision: self.commit(repository, revision)}

    def commit(self, repository: str, revision: str) -> str:
        """While the hub does not answer, the one that this machine has."""
        if re.fullmatch(r"[0-9a-f]{40}", revision):
            return revision
        try:
            listed = self._listed(repository, revision) if revision else None
            return listed or self._ask(_commit, repository, revision)
        except InputError:
            if commit := downloaded(repository, revision):
                return commit
            raise

    def adapter_config(self, repository: str, commit: str) -> Path | None:
        """None for a whole model. The hub's own cache remembers either answer, as a commit never changes."""
        from huggingface_hub import try_to_load_from_cache

        if (cached := try_to_load_from_cache(repository, ADAPTER_CONFIG, revision=commit)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return self._ask(_adapter_config, repository, commit)
        except InputError:
            if downloaded(repository, commit):
                return None
            raise

    def _refs(self, repository: str) -> dict[str, str]:
        return self._ask(_refs, repository)

    def _listed(self, repository: str, revision: str) -> str | None:
        try:
            return self._refs(repository).get(revision)
        except InputError:  # Some mirrors list nothing, yet know each revision.
            return None

    def _ask(self, request: Callable[..., Any], repository: str, *arguments: str) -> Any:
        question = request.__name__, repository, *arguments
        if question not in self._answers:
            self._answers[question] = self._outages.get(repository) or self._request(request, repository, *arguments)
        if isinstance(answer := self._answers[question], InputError):
            raise answer
        return answer

    def _request(self, request: Callable[..., Any], repository: str, *arguments: str) -> Any:
        try:
            return request(repository, *arguments)
        except Exception as error:  # The hub's client and its HTTP library share no exception class.
            failure = InputError(f"The hub did not give {repository} ({_cause(error)}).")
            status = getattr(getattr(error, "response", None), "status_code", None)
            # Its other revisions would each wait as long, or add to the requests that are already too many.
            if status is None or status == 429 or status >= 500:
                self._outages[repository] = failure
            return failure


def digests(repository: str, commit: str) -> dict[str, str]:
    """The hub's own digest of each file, so that a commit to the README changes nothing. Else the commit."""
    from huggingface_hub import HfApi

    try:
        files = HfApi().model_info(repository, revision=commit, files_metadata=True, timeout=TIMEOUT).siblings or []
    except Exception as error:
        if not downloaded(repository, commit):
            raise InputError(f"The hub did not give {repository} ({_cause(error)}). Try again.") from error
        return {"config.json": commit}
    return {
        file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id or f"{commit} {file.rfilename}"
        for file in files
        if is_among(file.rfilename, MODEL_FILES + TOKENIZER_FILES)
    }


def downloaded(repository: str, revision: str) -> str | None:
    """The commit that this machine has of a revision, which is what transformers loads when offline."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", ADAPTER_CONFIG):
        if isinstance(path := try_to_load_from_cache(repository, name, revision=revision or None), str):
            return Path(path).parent.name
    return None


def _refs(repository: str) -> dict[str, str]:
    """As `HfApi.list_repo_refs`, which takes no time-out and would wait for ever."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    address = f"{HfApi().endpoint}/api/models/{repository}/refs"
    reply = get_session().get(address, headers=build_hf_headers(), timeout=TIMEOUT)
    hf_raise_for_status(reply)
    refs = reply.json()
    return {ref["name"]: ref["targetCommit"] for ref in refs["branches"] + refs["tags"]}


def _commit(repository: str, revision: str) -> str:
    from huggingface_hub import HfApi

    return str(HfApi().model_info(repository, revision=revision or None, timeout=TIMEOUT).sha)


def _adapter_config(repository: str, commit: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, ADAPTER_CONFIG, revision=commit, etag_timeout=TIMEOUT))
    except RemoteEntryNotFoundError:
        return None


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
