"""The constants of the default method, `learned`. Each ranking records them in its provenance."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """A step's *level*, from 0 to 1, places its budget between the smallest and the largest on a log scale."""

    steps: int = 340
    pairs_per_step: int = 4

    # The prior
    prior_pairs: int = 128
    prior_steps: int = 2
    prior_weight: float = 0.4
    prior_floor: float = 0.03
    """This share of the prior is spread evenly. Otherwise rounding would decide among edges that score near zero."""
    candidates_per_edge: int = 20
    least_candidates: int = 200

    # Budgets
    smallest_budget: float = 0.3
    largest_budget: float = 5.0
    """Both are multiples of the size that is asked for."""
    smallest_share: float = 0.005
    """Budgets reach down to this share of the graph too, since the order below the smallest is not trained."""
    smallest_share_edges: int = 3
    """That share counts as at least this many edges."""
    first_level: float = 0.9
    """High, as a small circuit may be dead. Adam would make a full step of its gradient, which is only rounding."""
    active_per_budget: int = 3
    active_extra: int = 100
    """A step runs only the best edges, this multiple of its budget and this many more, which keeps it sparse."""

    # The mask
    first_softness: float = 0.5
    softness_fall: float = 0.15
    """The sigmoid's τ at the start, and how far that falls over the run."""
    first_steepening: float = 3
    steepening_rise: float = 7
    """A soft mask flatters a small circuit, so the model sees one that is this much steeper."""
    steepening_ends: float = 0.8
    """The level from which it sees the soft mask, which is steadier."""

    # The loss
    temperature: float = 2.0
    """Half of the KL is taken at this temperature, where each pair tells of more than its likeliest tokens."""
    kl_floor: float = 0.03
    """The logarithm is of KL plus this share of the empty circuit's, which keeps its gradient bounded."""
    metric_weight: float = 0.35
    largest_miss: float = 0.5
    """A larger mean miss on the metric pulls no harder."""
    bands: int = 8
    """Four pairs tell the mean miss poorly, so a running mean is kept for each of this many bands of levels."""
    least_band_update: float = 0.3
    caution: float = 0.6
    """Leaving out edges whose effects cancel fits the training pairs and no others. So at large budgets an edge is
    also credited with this share of its gradient's size, whatever its sign."""

    # Adam
    edge_rate: float = 0.07
    node_rate: float = 0.05
    rate_falls_over: float = 0.5
    """The last share of the run, in which the rates fall to zero."""
    first_moment_decay: float = 0.5
    second_moment_decay: float = 0.97

    # Drafts
    drafts: int = 6
    draft_spacing: float = 0.05
    """The scores are kept at this many moments, this share of the run apart, up to its end."""
    draft_pairs: int = 64


RECIPE = Recipe()
