"""Where words about faithfulness begin."""

PARTLY_FAITHFUL = 0.4
FAITHFUL = 0.8
OVER_OPTIMISED = 1.2
"""A circuit gets further above the model than this by dropping what works against the answer, not by being like it."""
