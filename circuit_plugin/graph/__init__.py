"""The computational graph of a transformer, and rankings and circuits over its edges."""

from .circuit import Circuit
from .graph import GRANULARITIES, Graph
from .ranking import Ranking

__all__ = ["GRANULARITIES", "Circuit", "Graph", "Ranking"]
