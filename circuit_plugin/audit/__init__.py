"""Audits: the same test on every checkpoint of a training run, redone only where something changed.

`sources` reads an audit file and finds its checkpoints. `findings` is what has been found on them, and how that is
judged. `steps` does the work for one checkpoint and task. `audit.py` joins these for scripts and for Dagster.
None of it needs Dagster, and torch is imported only when a model has to run.
"""
