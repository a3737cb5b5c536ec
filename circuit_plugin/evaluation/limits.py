"""Where words about faithfulness begin."""

PARTLY_FAITHFUL = 0.4
FAITHFUL = 0.8
OVER_OPTIMISED = 1.2
"""A circuit gets further above the model than this by dropping what works against the answer, not by being like it."""
LEAST_AGREEMENT = 0.7
"""The share of pairs on which a circuit that carries a behaviour has the model's likeliest token."""
MOST_LEFT = 0.2
"""The most of a behaviour that the model keeps without a complete circuit."""
