"""Audits: the same test on every checkpoint of a training run, redone only where something changed.

`Audit` is an audit file. A `Partition` is one checkpoint and task, and its steps keep their results in a `Store`
under digests of all that decides them. `drift` compares a partition with its baseline and records a `Finding`,
and `History` is all findings. None of this needs Dagster, and torch is imported only when a model has to run.
"""
