"""An audit file, and the checkpoints and tasks that it names at the moment when they are first asked for."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import xxhash

from ...errors import InputError, choose, whole_number
from ...files import PathLike, as_path
from ...graph.storage import reading
from ...methods.catalogue import METHODS, aimed_at, method_options
from ...tasks.loading import builtin_tasks, load_task
from .checkpoints import Checkpoint, find, on_its_base, spaced
from .hub import Hub
from .placement import Placement, resolve
from .settings import Settings, secret
from .store import Store, digest

if TYPE_CHECKING:
    from ...tasks.task import Task


@dataclass(frozen=True)
class Method:
    """A method as the audit runs it."""

    name: str
    options: dict[str, Any]
    """For `discover`, with files still as paths."""
    edges: int | None
    unrelated: tuple[Task, ...]
    key: str
    """A digest of all in it that decides a ranking."""


class AuditFile:
    """Checkpoints, tasks and methods have names that are safe as folders and partition keys."""

    def __init__(self, path: Path, settings: Settings, hub: Hub | None = None) -> None:
        self.path, self.home, self.settings, self.hub = path, path.parent, settings, hub or Hub()
        output = settings.output
        self.output = as_path(output) if "://" in output else (self.home / Path(output).expanduser()).resolve()
        self.store = Store(self.output / "_store")
        self._tasks = _named((Path(source).stem, (source, more)) for source, more in _entries(settings.tasks, "source"))
        self._methods = _named(
            (choose("method", name, METHODS), (name, more)) for name, more in _entries(settings.methods, "name")
        )

    @classmethod
    def read(cls, path: PathLike, hub: Hub | None = None) -> Self:
        """The hub is asked once about each repository, unless an earlier audit's `hub` has the answer."""
        return cls(Path(path).absolute(), Settings.read(Path(path)), hub)

    @property
    def task_names(self) -> list[str]:
        return list(self._tasks)

    @cached_property
    def matches(self) -> dict[str, list[Checkpoint]]:
        """What each entry of `checkpoints` finds, before `spacing` thins it out."""
        return {x: find(x, self.home, self.hub, not self.settings.remote) for x in self.settings.checkpoints}

    @cached_property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """In the order of the file's entries, and in numeric order within each."""
        found: dict[str, Checkpoint] = {}
        for matches in self.matches.values():
            for checkpoint in spaced(matches, self.settings.spacing):
                # A glob beside the output folder is not meant to match it.
                if checkpoint.source != str(self.output):
                    found.setdefault(checkpoint.label, checkpoint)
        if not self.settings.remote:  # A server takes no adapters.
            found = {label: on_its_base(each, self.hub) for label, each in found.items()}
        return {name: replace(each, name=name) for name, each in _named(found.items()).items()}

    @cached_property
    def placement(self) -> Placement:
        """Where a model would run, and in which type, if this process loaded it."""
        return resolve(self.settings, self.store)

    @property
    def expected_placement(self) -> Placement | None:
        """What a finding must have been made with to be current. What workers have cannot be seen from here."""
        return None if self.settings.celery else self.placement

    @cached_property
    def tokenizer(self) -> Checkpoint | None:
        """Where every checkpoint's tokenizer is, if not in the checkpoint itself."""
        if self.settings.tokenizer is None:
            return None
        found = find(self.settings.tokenizer, self.home, self.hub)
        if len(found) > 1 or not found[0].signature:
            raise InputError(f"`tokenizer` is {self.settings.tokenizer!r}. Give one folder or hub id that exists.")
        return found[0]

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {name: self._load_task(*entry) for name, entry in self._tasks.items()}

    @cached_property
    def task_keys(self) -> dict[str, str]:
        """For each task, a digest of its pairs, their settings and their split."""
        split = self.settings.seed, self.settings.split_by
        return {name: digest(_task_key(task), split) for name, task in self.tasks.items()}

    @cached_property
    def methods(self) -> dict[str, Method]:
        return {name: self._method(*entry) for name, entry in self._methods.items()}

    def check(self) -> None:
        """Refuse what is wrong whatever the checkpoint."""
        for task in self.tasks.values():
            task.split(seed=self.settings.seed, by=self.settings.split_by)
        for method in self.methods.values():
            method_options(method.name, method.options | ({"unrelated": method.unrelated} if method.unrelated else {}))
        webhook = self.settings.checks.webhook
        if webhook and not secret("webhook", webhook).startswith(("http://", "https://")):
            raise InputError("`webhook` is not an http or https address. Give one, or $VARIABLE.")

    def afresh(self) -> Self:
        """The same audit, which will look at the checkpoints' folders again."""
        now = type(self)(self.path, self.settings, self.hub)
        now.tasks, now.task_keys, now.methods = self.tasks, self.task_keys, self.methods
        return now

    def file(self, text: object) -> Path:
        if not isinstance(text, str):
            raise InputError(f"{text!r} is not a path. Give a file's path, in quotes.")
        return self.home / Path(text).expanduser()

    def _load_task(self, source: str, options: dict[str, Any]) -> Task:
        if options.get("only_correct"):
            raise InputError("An audit tests every checkpoint on the same pairs. Leave out `only_correct`.")
        path = self.file(source)
        by_name = source in builtin_tasks() or not (path.suffix or path.exists())
        return load_task(source if by_name else path, **{"seed": self.settings.seed, **options})

    def _method(self, name: str, given: dict[str, Any]) -> Method:
        options = {"seed": self.settings.seed, **given}
        for option in {"activations", "resume"} & set(options):
            raise InputError(f"An audit sets `{option}` for each method itself. Leave it out of {name}'s entry.")
        edges = options.pop("edges", self.settings.edges)
        options |= aimed_at(name, None if edges is None else whole_number("edges", edges))
        others = options.pop("unrelated", [])
        others = _entries(others if isinstance(others, list) else [others], "source")
        unrelated = tuple(self._load_task(*entry) for entry in others)
        deciding = {key: value for key, value in options.items() if key not in ("batch_size", "memory")}
        for option in {"candidates", "start"} & set(options):
            options[option] = self.file(options[option])
            with reading("ranking or circuit", options[option]):
                deciding[option] = xxhash.xxh3_128_hexdigest(options[option].read_bytes())
        return Method(name, options, edges, unrelated, digest(name, deciding, [*map(_task_key, unrelated)]))


def _task_key(task: Task) -> str:
    origin = task.origin.copy()
    origin.pop("columns", None)  # Only what they hold counts.
    settings = asdict(replace(task, refit=None, pairs=(), origin=origin))
    # Stored findings know their task by this key, so a setting that is not in use must leave it as it is.
    unused = {name for name in ("only_correct", "chat_options") if not settings[name]}
    return digest({name: value for name, value in settings.items() if name not in unused}, repr(task.pairs))


def _entries(entries: list[Any], key: str) -> list[tuple[str, dict[str, Any]]]:
    """Each entry, a string or a table, as its `key` and its other options."""
    tables = [entry if isinstance(entry, dict) else {key: entry} for entry in entries]
    for table in tables:
        if not isinstance(table.get(key), str):
            raise InputError(f"The entry {table} has no `{key}`. Add one.")
    return [(table[key], {name: value for name, value in table.items() if name != key}) for table in tables]


def _named[T](labelled: Iterable[tuple[str, T]]) -> dict[str, T]:
    named: dict[str, T] = {}
    for label, value in labelled:
        name = base = re.sub(r"[^\w.@-]+", "_", label).strip("._") or "here"
        number = 1
        while named.setdefault(name, value) != value:
            name = f"{base}-{(number := number + 1)}"
    return named
