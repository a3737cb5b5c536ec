"""The audit file. docs/audits.md describes its keys."""

from __future__ import annotations

import glob
import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from circuit_plugin.errors import InputError, choose
from circuit_plugin.files import DATASETS, PathLike
from circuit_plugin.methods.catalogue import DEFAULT_METHOD, METHODS

Entries = Annotated[list[str | dict[str, Any]], Field(min_length=1)]


class _File(BaseModel):
    model_config = ConfigDict(strict=True)

    output: str = "runs"
    checkpoints: Annotated[list[str], Field(min_length=1)]
    tasks: Entries
    methods: Entries = [DEFAULT_METHOD]
    edges: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    split_by: str | None = None
    schedule: str | None = None


@dataclass(frozen=True)
class Entry:
    """A checkpoint, task or method: what to load or call, and with which options."""

    source: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Audit:
    """Entries are keyed by names that are safe as partition keys and as folders."""

    output: Path
    checkpoints: dict[str, Entry]
    tasks: dict[str, Entry]
    methods: dict[str, Entry]
    edges: int | None
    seed: int
    split_by: str | None
    schedule: str | None

    @classmethod
    def read(cls, path: PathLike) -> Audit:
        try:
            keys = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            for key in keys:
                choose("key", key, _File.model_fields)
            file = _File.model_validate(keys)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"In {path}, `{fault['loc'][0]}`: {fault['msg']}. Correct that key.") from error
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
        folder = Path(path).resolve().parent
        checkpoints = [found for text in file.checkpoints for found in _checkpoints(text, folder)]
        tasks = [_task(_entry(entry, "source"), folder) for entry in file.tasks]
        methods = [_entry(entry, "name") for entry in file.methods]
        return cls(
            (folder / Path(file.output).expanduser()).resolve(),
            _keyed(checkpoints),
            _keyed(tasks),
            _keyed((choose("method", method.source, METHODS), method) for method in methods),
            file.edges,
            file.seed,
            file.split_by,
            file.schedule,
        )


def _entry(entry: str | dict[str, Any], key: str) -> Entry:
    if isinstance(entry, str):
        return Entry(entry, {})
    if not isinstance(entry.get(key), str):
        raise InputError(f"The entry {entry} has no `{key}`. Add one.")
    return Entry(entry[key], {name: value for name, value in entry.items() if name != key})


def _task(entry: Entry, folder: Path) -> tuple[str, Entry]:
    path = folder / Path(entry.source).expanduser()
    builtin = (DATASETS / "tasks" / f"{entry.source}.toml").is_file() or not path.suffix
    return path.stem, entry if builtin else Entry(str(path), entry.options)


def _checkpoints(text: str, folder: Path) -> list[tuple[str, Entry]]:
    pattern = os.path.expanduser(text)  # noqa: PTH111
    matches = [pattern] if (folder / pattern).is_dir() else glob.glob(pattern, root_dir=folder)  # noqa: PTH207
    found = sorted((match for match in matches if (folder / match).is_dir()), key=_numerically)
    if found:
        return [(match, Entry(str(folder / match), {})) for match in found]
    name, _, revision = text.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or (folder / name.split("/")[0]).is_dir():
        raise InputError(f"No checkpoint folder matches {text!r} in {folder}. Correct it, or give a hub id.")
    return [(text, Entry(name, {"revision": revision or None}))]


def _numerically(text: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]


def _keyed(named: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    keyed: dict[str, Entry] = {}
    for name, entry in named:
        key = base = re.sub(r"[^\w.@-]+", "_", name).strip("._") or "here"
        number = 1
        while keyed.setdefault(key, entry) != entry:
            key = f"{base}-{(number := number + 1)}"
    return keyed
