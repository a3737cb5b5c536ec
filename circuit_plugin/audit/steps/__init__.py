"""The work on one checkpoint and task. Each result is kept under a digest of all that decides it."""
