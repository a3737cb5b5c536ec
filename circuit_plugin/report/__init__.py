"""Results to look at and to publish: the study behind a report, its page, figures, and files for other tools."""

PICTURES = ("svg", "png", "pdf")
EXTRAS = ("minimality", "stability", "exact", "mib", "explain")
"""The costly parts of a study. They are named here so that commands can check them without importing numpy."""
