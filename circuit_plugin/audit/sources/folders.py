"""A checkpoint's files: which of them matter, whether they are all there, and what they hold."""

import hashlib
import json
import time
from fnmatch import fnmatch
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from .store import digest

ADAPTER_CONFIG = "adapter_config.json"
MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", ADAPTER_CONFIG)
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*"),
)
BASE = "base/"
"""Marks the files of the model that an adapter is applied to."""
COARSEST_TICK = 2.0
"""Seconds. No common file system stamps changes more coarsely."""


def is_among(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name.removeprefix(BASE), pattern) for pattern in patterns)


def signature(folder: Path) -> tuple[str, float]:
    """A digest of the files' sizes and stamps, which renaming the folder keeps, and seconds since the latest."""
    try:
        stats = {name: path.stat() for name, path in _files(folder).items()}
        changed = max(max(stat.st_mtime, stat.st_ctime) for stat in list(stats.values()) or [folder.stat()])
    except OSError:  # A trainer is deleting or replacing it.
        return "unreadable", 0.0
    marks = {name: (stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()}
    return digest(marks), abs(time.time() - changed)


def digests(folder: Path) -> dict[str, str]:
    return {name: _file_digest(path) for name, path in _files(folder).items()}


def tree_digest(path: Path) -> str:
    """Of the contents of a file, or of all the files under a folder."""
    return digest({str(file.relative_to(path)): _file_digest(file) for file in _tree(path)})


def tree_signature(path: Path) -> str:
    return digest([(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in _tree(path)])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _tree(path: Path) -> list[Path]:
    files = [path] if path.is_file() else sorted(path.rglob("*")) if path.is_dir() else []
    return [
        file
        for file in files
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]


def problem(folder: Path) -> str | None:
    """What a folder lacks of a fully written checkpoint."""
    try:
        names = {path.name for path in folder.iterdir()}
        needed = set() if ADAPTER_CONFIG in names else {"config.json"}
        for index in folder.glob("*.safetensors.index.json"):
            needed |= set(json.loads(index.read_bytes())["weight_map"].values())
        shards = sorted(name for name in names if name.endswith(".safetensors"))
        if missing := sorted(needed - names):
            return f"{folder} lacks {missing[0]}. Save or copy the checkpoint again."
        if not shards:
            return f"{folder} has no weights in safetensors files. Save them in that format: pickles are never opened."
        for shard in shards:
            with safe_open(folder / shard, "numpy"):  # Checks the file's length against its header.
                pass
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        return f"{folder} is damaged or half written ({error}). Save or copy the checkpoint again."
    return None


def adapter_base(config: Path) -> tuple[str, str] | None:
    """The model that an adapter's config names, and its revision, which is "" for the main branch."""
    try:
        keys = json.loads(config.read_bytes())
        base, revision = keys["base_model_name_or_path"], keys.get("revision") or ""
    except OSError, ValueError, LookupError, TypeError:
        return None
    return (base, revision) if base and isinstance(base, str) and isinstance(revision, str) else None


def is_deleted(folder: Path) -> bool:
    """Whether a folder is known not to exist. An empty folder above it may be a disk that is not mounted."""
    for path in (folder, *folder.parents):
        try:
            names = [each.name for each in path.parent.iterdir()]
        except FileNotFoundError:
            continue
        except OSError:
            return False
        return bool(names) and path.name not in names
    return False


def _files(folder: Path) -> dict[str, Path]:
    """The files that loading reads. An optimizer's state, for one, is not among them."""
    base = adapter_base(folder / ADAPTER_CONFIG)
    return _own_files(folder) | (_base_files(Path(base[0])) if base else {})


def _base_files(base: Path) -> dict[str, Path]:
    return {BASE + name: path for name, path in _own_files(base).items()} if base.is_dir() else {}


def _own_files(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.iterdir())
    return {path.name: path for path in paths if is_among(path.name, MODEL_FILES + TOKENIZER_FILES) and path.is_file()}
