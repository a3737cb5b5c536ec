"""Results kept under a digest of all that decides them.

A result counts only while its bytes match its receipt, which is written after it. So a run that is killed,
or a file that is damaged, leaves a result that is simply missing.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from ...files import is_local, make_folder, write_text
from ...graph.storage import check_format, stamp

type Facts = dict[str, Any]
"""What is worth knowing of a result without opening it."""


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=repr).encode())


@dataclass(frozen=True)
class Store:
    folder: Path

    def entry(self, kind: str, key: str, ending: str = ".json") -> Entry:
        return Entry(self, key, self.folder / kind / f"{key}{ending}")

    def note(self, kind: str, key: str) -> Entry:
        """An entry that is all facts, and has no file but its receipt."""
        return Entry(self, key, self.folder / kind / key, has_file=False)

    def lock(self, key: str) -> AbstractContextManager[Any]:
        """Saves two runs from doing the same work. Without it, as on a URL, both write the same result."""
        if not is_local(self.folder):
            return nullcontext()
        return FileLock(make_folder(self.folder / "locks") / key)


@dataclass(frozen=True)
class Entry:
    store: Store
    key: str
    path: Path
    has_file: bool = True

    @property
    def receipt(self) -> Path:
        return self.path.with_name(f"{self.path.name}.receipt")

    def facts(self) -> Facts | None:
        """None unless the result is there, and as it was written."""
        try:
            receipt = json.loads(self.receipt.read_bytes())
            check_format("receipt", receipt)
            return receipt["facts"] if receipt["digest"] == self._seal(receipt["facts"]) else None
        except FileNotFoundError, ValueError, LookupError, TypeError:
            return None

    def ensure(self, make: Callable[[Path], Facts]) -> tuple[Facts, bool]:
        """The result's facts, and whether it was reused. If need be, `make` writes it to the path it is given."""
        if (facts := self.facts()) is not None:
            return facts, True
        with self.store.lock(self.key):
            if (facts := self.facts()) is not None:
                return facts, True
            facts = make(self.path)
            self.replace(facts)
            return facts, False

    def replace(self, facts: Facts) -> None:
        """Write the receipt anew, in one step."""
        write_text(self.receipt, json.dumps({**stamp("receipt"), "digest": self._seal(facts), "facts": facts}))

    def discard(self) -> None:
        self.receipt.unlink(missing_ok=True)

    def _seal(self, facts: Facts) -> str:
        return digest(xxhash.xxh3_128_hexdigest(self.path.read_bytes() if self.has_file else b""), facts)
