"""SHIFT (Marks et al., arXiv 2403.19647): remove the features that a probe should not rely on, and train it again."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...engine.site_names import layer_and_kind
from ...errors import InputError, whole_number
from ...files import PathLike, as_path
from ..bases.names import Node
from ..bases.worker import FeatureWorker
from ..circuits.attribution import node_effects, steps_of
from ..circuits.circuit import FeatureRanking
from ..circuits.nodes import named
from ..circuits.reading import cards
from ..texts import LabelledTexts, load_labelled, tokenise
from .debiased import Debiased
from .probe import Probe, pooled, up_to
from .review import read_review, write_review
from .scoring import accuracies

if TYPE_CHECKING:
    from ...runner.worker import State, Worker
    from ..bases.worker import FeatureSetup
    from ..model import FeatureModel

RANKED_TEXTS, READ_TEXTS, STRONGEST = 100, 1000, 20
SELECTIVITY = 2.0


@dataclass(frozen=True)
class Selection:
    """Features to remove, and how they were chosen, which the report repeats."""

    features: tuple[str, ...]
    chosen: str
    reviewed: frozenset[str] | None = None
    """In a review, the features that have a decision."""
    texts: frozenset[str] = frozenset()
    """Those that the choice was fitted on, which may not be tested on."""


class Shift:
    """A probe, trained here on `train` unless you bring one, and the steps that take its bias away.

    Args:
        train: Labelled texts, in any form that `load_labelled` takes.
        site, pooling: Where a new probe reads: by default, the mean of the residual stream at the last SAE's layer.
        method: How features are ranked: "attribution", or "ig" in ten steps.
    """

    def __init__(
        self,
        features: FeatureModel,
        train: Any,
        probe: Probe | None = None,
        *,
        site: str | None = None,
        pooling: str = "mean",
        method: str = "attribution",
        seed: int = 0,
    ) -> None:
        self.train, self.steps, self.seed = load_labelled(train), steps_of(method, 10), whole_number("seed", seed, 0)
        if probe is not None and not isinstance(probe, Probe):
            raise InputError(f"probe is a {type(probe).__name__}. Give Probe.of(it, site).")
        last = list(features.saes)[-1]
        site = probe.site if probe else site or ("input" if last == "input" else f"r{layer_and_kind(last)[0]}")
        self.site, self.pooling = site, probe.pooling if probe else pooling
        self.attached, self.features = features, up_to(features, site)
        if not self.features.saes:
            raise InputError(f"Every SAE comes after the probe at {site}. Probe a later layer.")
        self.probe = probe or self._fit(self.train.texts, self.train.labels)
        self.probe.setup(self.features, self.train.labels)

    @property
    def digests(self) -> dict[str, str]:
        return {site: sae.digest[:16] for site, sae in self.attached.saes.items()}

    @cached_property
    def ranking(self) -> FeatureRanking:
        """Each node's effect, summed over positions, on the probe's log-odds for a training text's own label."""
        return self._rank(self.probe, self.train.texts, self.train.labels)

    def write_review(self, path: PathLike, count: int = 100, annotations: Any = None) -> None:
        """A CSV file of the probe's `count` strongest features with their evidence. Fill in its `decision` column."""
        names = _features(self.ranking)[: whole_number("count", count)]
        texts = [self.train.texts[index] for index in self._sample(len(self.train), READ_TEXTS)]
        found = cards(self.features, names, texts, 3, annotations)
        write_review(path, {name: self.ranking[name] for name in names}, found, self.digests)

    def reviewed(self, path: PathLike, **options: Any) -> Selection | None:
        """What the review file marks as `remove`, or None while it has no decision. If absent, it is written first."""
        if not as_path(path).exists():
            self.write_review(path, **options)
        return self._selection(path) if read_review(path, self.digests) else None

    def choose_by_spurious_labels(self, labelled: Any, count: int = 150) -> Selection:
        """Not SHIFT proper, which needs no such labels: choose automatically, from texts with every pair of labels.

        Of the features that track the spurious label twice as closely as the intended one, these are the `count`
        that a probe for the spurious label relies on most.
        """
        texts = load_labelled(labelled).balanced(self.seed)
        assert texts.spurious is not None
        ranking = self._rank(self._fit(texts.texts, texts.spurious), texts.texts, texts.spurious)
        spurious, intended = self._associations(texts, [texts.spurious, texts.labels])
        selective = [name for name in _features(ranking) if spurious.get(name, 0) > SELECTIVITY * intended.get(name, 0)]
        chosen = tuple(selective[: whole_number("count", count)])
        return Selection(chosen, "automatically, from spurious labels", texts=frozenset(texts.texts))

    def apply(
        self, remove: PathLike | Selection | Iterable[str], test: Any, *, retrain: bool = True, balanced: Any = None
    ) -> Debiased:
        """Ablate features, keeping the error terms, retrain the probe, and measure that beside its controls.

        Args:
            remove: The review file, a `Selection`, or features' names.
            test: Held-out labelled texts, best with every pair of a label and a spurious label.
            balanced: Other such texts, for a probe that was never biased and one for the spurious label.
        """
        selection, test = self._selection(remove), load_labelled(test).spelt_as(self.train)
        balanced = None if balanced is None else load_labelled(balanced).spelt_as(self.train, test).balanced(self.seed)
        self.probe.setup(self.features, test.labels)
        if shared := set(test.texts) & {*self.train.texts, *selection.texts, *(balanced.texts if balanced else ())}:
            raise InputError(
                f"{len(shared):,} test texts are also used to train or choose, such as {min(shared)[:60]!r}. "
                "Remove them."
            )
        # The control takes as many features, from those that are active on the training texts.
        active = sorted(_features(self.ranking))
        by_chance = random.Random(self.seed).sample(active, min(len(active), len(selection.features)))
        plain, ablated, control = (self._pooled(test.texts, names) for names in ((), selection.features, by_chance))

        def trained(names: Sequence[str]) -> Probe:
            return self._fit(self.train.texts, self.train.labels, names) if retrain and names else self.probe

        final = trained(selection.features)
        runs = {"original": self.probe.predict(plain), "ablated": self.probe.predict(ablated)}
        runs |= {"ablated and retrained": final.predict(ablated)} if retrain else {}
        runs["random features" + " and retrained" * retrain] = trained(by_chance).predict(control)
        readable = None
        if balanced is not None and balanced.spurious is not None:
            runs["balanced data"] = self._fit(balanced.texts, balanced.labels).predict(plain)
            guesses = self._fit(balanced.texts, balanced.spurious, selection.features).predict(ablated)
            readable = test.spurious and float(np.mean(np.array(guesses) == np.array(test.spurious)))
        strongest = _features(self.ranking)[:STRONGEST]
        report = {
            "chosen": selection.chosen,
            "accuracy": {name: accuracies(predictions, test, self.train) for name, predictions in runs.items()},
            "spurious_still_readable": readable,
            "strongest_without_decision": selection.reviewed and [x for x in strongest if x not in selection.reviewed],
            "error_share": self.ranking.error_share,
            "groups": {
                name: [[*key, n] for key, n in each.groups.items()]
                for name, each in [("train", self.train), ("test", test)]
            },
            "provenance": {"model": self.features.model.identity(), "saes": self.features.digest, "seed": self.seed},
        }
        needed = self.features.only(Node.parse(name).site for name in selection.features)
        return Debiased(needed, final, selection.features, report)

    def _selection(self, remove: Any) -> Selection:
        if isinstance(remove, str | os.PathLike):
            decisions = read_review(remove, self.digests)
            if not decisions:
                raise InputError(f"{remove} has no decision yet. Fill in its `decision` column with keep or remove.")
            removed = tuple(name for name, word in decisions.items() if word == "remove")
            return Selection(removed, "by review", frozenset(decisions))
        if isinstance(remove, Selection):
            return remove
        return Selection(tuple(dict.fromkeys(Node.parse(name).anywhere for name in remove)), "by name")

    def _sample(self, total: int, count: int) -> list[int]:
        return random.Random(self.seed).sample(range(total), min(total, count))

    def _pooled(self, texts: Sequence[str], removed: Sequence[str] = ()) -> np.ndarray:
        return pooled(self.attached, texts, self.site, self.pooling, removed)

    def _fit(self, texts: Sequence[str], labels: Sequence[str], removed: Sequence[str] = ()) -> Probe:
        return Probe.fit(self._pooled(texts, removed), labels, self.site, self.pooling)

    def _rank(self, probe: Probe, texts: Sequence[str], labels: Sequence[str]) -> FeatureRanking:
        chosen = self._sample(len(texts), RANKED_TEXTS)
        with self.features.experiment(tokenise(self.features.model, [texts[index] for index in chosen])) as experiment:
            setup = probe.setup(self.features, [labels[index] for index in chosen])
            return FeatureRanking(
                node_effects(self.features, experiment, setup, self.steps), {"saes": self.features.digest}
            )

    def _associations(self, texts: LabelledTexts, columns: list[Sequence[str]]) -> list[dict[str, float]]:
        """For each column of labels, how far apart each feature's class means are. On one feature they compare as
        correlations do."""
        members = [np.array(column)[:, None] == np.unique(column) for column in columns]
        weights = np.concatenate([each / each.sum(0) for each in members], 1)
        with self.features.experiment(tokenise(self.features.model, list(texts.texts))) as experiment:
            setup: FeatureSetup = {"probe": {"site": self.site, "pooling": "mean"}}
            state = self.features.run(experiment, "Averaging features", _class_means, setup, weights=weights)
        found: list[dict[str, float]] = [{} for _ in columns]
        for site, sae in self.features.saes.items():
            names = named(self.features, site, [(0, feature) for feature in range(sae.size)])
            for spreads, means in zip(
                found, np.split(state[site], np.cumsum([x.shape[1] for x in members])[:-1]), strict=True
            ):
                spreads.update(zip(names, means.std(0).tolist(), strict=True))
        return found


def _features(ranking: FeatureRanking) -> list[str]:
    return [name for name in ranking if not name.endswith(".error")]


def _class_means(worker: Worker, state: State, setup: FeatureSetup, weights: np.ndarray) -> Iterator[None]:
    features = FeatureWorker(worker, setup)

    def work(examples: list[Any]) -> dict[str, torch.Tensor]:
        batch = features.batch(examples)
        values = features.read(batch)
        return {site: features.pooled(batch, features.bases[site].strengths(x)) for site, x in values.items()}

    for indices, means in worker.map(state, work):
        state.update({site: state.get(site, 0) + weights[indices].T @ x.cpu().numpy() for site, x in means.items()})
        worker.advance(len(indices))
        yield None
