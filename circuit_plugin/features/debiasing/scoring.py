"""How well a probe does on test texts: overall, on its worst group, and at the label that it should ignore."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import binomtest

if TYPE_CHECKING:
    from ..texts import LabelledTexts


def accuracies(predictions: list[str], test: LabelledTexts, train: LabelledTexts) -> dict[str, Any]:
    """Groups are pairs of a label and a spurious label or, without those, labels. Intervals are Wilson's, at 95%."""
    right = np.array(predictions) == np.array(test.labels)
    keys = np.array([repr(key) for key in zip(test.labels, test.spurious or test.labels, strict=True)])
    worst = min((right[keys == key] for key in np.unique(keys)), key=np.mean)
    return {
        "intended": float(right.mean()),
        "intended_interval": _interval(right),
        "spurious": _spurious(predictions, test, train),
        "worst_group": float(worst.mean()),
        "worst_group_interval": _interval(worst),
    }


def _spurious(predictions: list[str], test: LabelledTexts, train: LabelledTexts) -> float | None:
    """The accuracy of reading each prediction as the spurious label that it most often had in training.

    Without spurious labels there, the pairing is the one that suits the predictions best. Chance is ideal.
    """
    if test.spurious is None:
        return None
    seen = (
        zip(train.labels, train.spurious, strict=True)
        if train.spurious
        else zip(predictions, test.spurious, strict=True)
    )
    partner = {label: other for (label, other), _ in reversed(Counter(seen).most_common())}
    return float(
        np.mean([partner.get(label) == other for label, other in zip(predictions, test.spurious, strict=True)])
    )


def _interval(right: np.ndarray) -> list[float]:
    return [float(end) for end in binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")]
