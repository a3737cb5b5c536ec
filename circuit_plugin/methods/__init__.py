"""Discovery methods, one to a file. Each takes an open `Experiment` and its own options, and returns a ranking."""
