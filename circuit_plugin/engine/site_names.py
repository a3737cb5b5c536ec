"""Where a site stands in the model. Drawings sort sites too, so this imports no torch."""

KINDS = ("z", "ao", "a", "mid", "mo", "m", "r")
"""In the order in which a block computes them."""


def layer_and_kind(site: str) -> tuple[int, int]:
    """A site's layer and the number of its kind. The input counts as the residual stream after layer -1."""
    kind = site.rstrip("0123456789")
    return (-1, KINDS.index("r")) if site == "input" else (int(site[len(kind) :]), KINDS.index(kind))


def residual_after(layer: int) -> str:
    return "input" if layer < 0 else f"r{layer}"
