"""Results to look at and to publish: the study behind a report, its page, figures, and files for other tools."""
