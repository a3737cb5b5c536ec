"""Paths, local or on any fsspec URL, and writing so that a reader, or a crash, never sees half a file."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast
from uuid import uuid4

from .errors import InputError, WriteError

type PathLike = str | os.PathLike[str]

STORAGE_REMEDY = "Check the free space, the permissions and any limit on a file's size, and try again."
_WRITE_FAILED = re.compile(r"iostream error|inline_container\.cc|\(os error \d+\)|disk I/O error|disk is full")

_PACKAGE = Path(__file__).parent
# A wheel carries the data inside the package; a checkout keeps it beside the package.
DATASETS = _PACKAGE / "datasets" if (_PACKAGE / "datasets").is_dir() else _PACKAGE.parent / "datasets"


def as_path(path: PathLike) -> Path:
    """A `Path` or, for a URL such as s3://bucket/runs, an object with the same methods."""
    if not isinstance(path, str) or "://" not in path:
        return path if hasattr(path, "fs") else Path(path)  # type: ignore[return-value]
    from upath import UPath

    try:
        url = UPath(path)
        url.fs.dircache.use_listings_cache = False  # Other machines write here too.
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot use {path.partition('://')[0]}:// URLs: {error}") from error
    return Path(url.path) if url.protocol in ("file", "local") else cast(Path, url)


def is_local(path: Path) -> bool:
    return not hasattr(path, "fs")


def make_folder(path: PathLike) -> Path:
    """Make sure that a folder for results exists."""
    folder = as_path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror or error}. Choose another.") from error
    return folder


def refuse_without_room(folder: Path, size: int, remedy: str) -> None:
    if is_local(folder) and size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The activations take {size / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free. {remedy}"
        )


@contextmanager
def local_copy(folder: Path) -> Iterator[Path]:
    """A folder's own files on this machine, for libraries that take no URL."""
    with TemporaryDirectory() as scratch:
        for name in () if is_local(folder) else sizes(folder):
            Path(scratch, name).write_bytes((folder / name).read_bytes())
        yield folder if is_local(folder) else Path(scratch)


def open_to_seek(path: PathLike) -> BinaryIO:
    """Open a file for reading here and there, without fetching ahead."""
    source: Any = as_path(path)
    return source.open("rb") if is_local(source) else source.open("rb", cache_type="none")


def has_content(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except FileNotFoundError:
        return False


def sizes(folder: Path) -> dict[str, int]:
    """The length of each file in a folder that may not exist."""
    from upath import UPath

    where = UPath(folder)
    found = where.fs.find(where.path, maxdepth=1, detail=True)
    return {name.rpartition("/")[2]: details["size"] for name, details in found.items()}


def read_all(folder: Path, ending: str) -> list[bytes]:
    """The content of each such file in a folder. An object store is asked for them all at once."""
    from upath import UPath

    where = UPath(folder)
    paths = [name for name in where.fs.find(where.path, maxdepth=1) if name.endswith(ending)]
    return where.fs.cat_ranges(paths, None, None, on_error="raise") if paths else []


@contextmanager
def atomic(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a local scratch path that replaces `path` only if the block succeeds.

    A file that is not `durable` may be damaged by a power cut, so its reader has to check it.
    """
    target: Any = as_path(path)
    scratch: Any = make_folder(target.parent) / f".{target.name}.{uuid4().hex}.tmp"
    try:
        if is_local(target):
            yield scratch
            if durable:
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
            scratch.replace(target)
        else:
            with TemporaryDirectory() as folder:
                yield Path(folder, "file")
                target.fs.put_file(str(Path(folder, "file")), scratch.path)
            target.fs.mv(scratch.path, target.path)
    except Exception as error:
        if isinstance(error, InputError) or not (cause := storage_fault(error)):
            raise
        raise WriteError(f"Cannot write {path}: {cause}. {STORAGE_REMEDY}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def storage_fault(error: BaseException | None) -> str | None:
    """What the system refused, if that is behind `error`. torch, safetensors and SQLite have errors of their own."""
    while error is not None:
        if isinstance(error, OSError):
            return error.strerror or str(error)
        if _WRITE_FAILED.search(str(error)):
            return str(error).strip().splitlines()[0].rstrip(". ")
        error = error.__cause__
    return None


def inert(text: str) -> str:
    """For a spreadsheet's cell: on one line, and never a formula."""
    text = re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", " ", text).strip()
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())
