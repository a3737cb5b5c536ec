"""95% bootstrap intervals over pairs, for a mean and for a ratio of means."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float

RESAMPLES = 2000
MOST_FOR_BCA = 2000
"""Its jackknife grows with the square of the pairs, and with more than this the plain percentiles are as good."""


def interval(
    values: Float[np.ndarray, "pair"], over: Float[np.ndarray, "pair"] | None = None
) -> tuple[float, float] | None:
    """For the mean of `values`, or for that over the mean of `over`. None with a single pair."""
    from scipy.stats import bootstrap, norm, t

    if len(values) < 2:
        return None
    over = np.ones(len(values)) if over is None else over

    def ratio(above: np.ndarray, below: np.ndarray, axis: int) -> np.ndarray:
        return above.mean(axis) / below.mean(axis)

    # Bootstrap intervals of few pairs are too narrow, so the level is expanded as in Hesterberg (2015).
    count = len(values)
    level = min(0.999, 1 - 2 * norm.cdf(np.sqrt(count / (count - 1)) * t.ppf(0.025, count - 1)))
    # Where every resample gives one value BCa is undefined, and the percentiles are right.
    for method in ["BCa"] * (len(values) <= MOST_FOR_BCA) + ["percentile"]:
        with warnings.catch_warnings(action="ignore"):
            options = {"n_resamples": RESAMPLES, "batch": max(1, 2**22 // len(values)), "rng": np.random.default_rng(0)}
            ends = bootstrap(
                (values, over), ratio, paired=True, confidence_level=level, method=method, **options
            ).confidence_interval
        if np.isfinite(ends).all():
            return float(ends.low), float(ends.high)
    return None
