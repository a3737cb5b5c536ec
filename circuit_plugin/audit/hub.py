"""Revisions on the Hugging Face hub, by their metadata alone."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import InputError
from .folders import MODEL_FILES, TOKENIZER_FILES, is_among

TIMEOUT = 20


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text))


def commits(repository: str, revision: str) -> dict[str, str]:
    """The commit of a revision, or of each branch and tag that matches a glob. "" is the main branch."""
    from huggingface_hub import HfApi

    several = bool(set("*?[") & set(revision))
    try:
        if not several:
            return {revision: str(HfApi().model_info(repository, revision=revision or None, timeout=TIMEOUT).sha)}
        refs = HfApi().list_repo_refs(repository)
        found = {ref.name: ref.target_commit for ref in refs.branches + refs.tags if fnmatchcase(ref.name, revision)}
    except Exception as error:  # The hub's client and its HTTP library share no exception class.
        if not several and (commit := _downloaded(repository, revision)):
            return {revision: commit}
        raise InputError(f"The hub did not give {repository} either ({_cause(error)}).") from error
    if not found:
        raise InputError(f"Nor does any branch or tag of {repository} on the hub.")
    return found


def digests(repository: str, commit: str) -> dict[str, str]:
    """The hub's own digest of each file, so that a commit to the README changes nothing. Else the commit."""
    from huggingface_hub import HfApi

    try:
        files = HfApi().model_info(repository, revision=commit, files_metadata=True, timeout=TIMEOUT).siblings or []
    except Exception as error:
        if not _downloaded(repository, commit):
            raise InputError(f"The hub did not give {repository} ({_cause(error)}). Try again.") from error
        return {"config.json": commit}
    return {
        file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id or f"{commit} {file.rfilename}"
        for file in files
        if is_among(file.rfilename, MODEL_FILES + TOKENIZER_FILES)
    }


def _downloaded(repository: str, revision: str) -> str | None:
    """The commit that this machine has of a revision, which is what transformers loads when offline."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    return Path(path).parent.name if isinstance(path, str) else None


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
