"""The survey's inputs: generated agreement prompts of any length, and what its jobs start from."""

import csv
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import circuit_plugin as cp

from .measure import forward_seconds

NOUNS = [
    *("dog", "cat", "boy", "girl", "car", "house", "book", "tree", "road"),
    *("bird", "teacher", "doctor", "student", "player", "friend", "window", "door", "table"),
]
PHRASES = [
    f"{where} the {place}"
    for where in ("near", "behind", "in front of", "at the end of", "on the other side of", "in the middle of", "by")
    for place in ("river", "old bridge", "city", "market", "hill", "small town", "garden", "station", "lake", "wall")
]
SAES = {"layers": [2, 3], "steps": 100}


@dataclass(frozen=True)
class Inputs:
    """Jobs find circuits on `pairs` pairs of about `tokens` tokens, and have as many to test them on."""

    folder: Path
    source: str
    tokens: int
    pairs: int

    def write(self, with_saes: bool) -> float:
        """Fill the folder, and give F in seconds."""
        rows = self._rows()
        _write_table(self.folder / "pairs.csv", rows)
        _write_table(self.folder / "half.csv", rows[: self.pairs])
        texts = [{"text": x["clean"], "label": x["answer"], "spurious": x["clean"].split()[0]} for x in rows]
        for name, part in [("train", slice(self.pairs)), ("test", slice(self.pairs, self.pairs * 3 // 2))]:
            _write_table(self.folder / f"{name}.csv", texts[part])
        _write_table(self.folder / "balanced.csv", texts[self.pairs * 3 // 2 :])
        ranking = cp.discover(self.model, self.halves[0][:8], "eap")
        ranking.save(self.folder / "ranking.parquet")
        ranking.top(300).save(self.folder / "circuit.json")
        if with_saes:
            cp.train_saes(self.model, self.folder / "saes", self.folder / "train.csv", **SAES)  # type: ignore[arg-type]
        return forward_seconds(self.model, self.halves[0])

    @cached_property
    def model(self) -> cp.Model:
        return cp.load(self.source)

    @cached_property
    def halves(self) -> tuple[cp.Task, cp.Task]:
        return cp.load_task(self.folder / "pairs.csv").split()

    @cached_property
    def features(self) -> cp.FeatureModel:
        return cp.attach_saes(self.model, self.folder / "saes", self.halves[0])

    def _rows(self) -> list[dict[str, str]]:
        """A pair differs from its second token on, so the engine can skip next to nothing."""
        rng, rows = random.Random(0), dict[tuple[str, str], dict[str, str]]()
        while len(rows) < 2 * self.pairs:
            noun, rest, plural = rng.choice(NOUNS), "", len(rows) % 2
            while len(rest.split()) < self.tokens - 5:
                rest += " " + rng.choice(PHRASES)
            forms = [f"{('The', 'Our')[len(rows) // 2 % 2]} {noun}{ending}{rest}" for ending in ("", "s")]
            verbs = ["is", "are"]
            rows.setdefault(
                (noun, rest),
                {"clean": forms[plural], "corrupted": forms[1 - plural]}
                | {"answer": verbs[plural], "wrong_answer": verbs[1 - plural]},
            )
        return list(rows.values())


def _write_table(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
