"""Discovery methods, one to a file. Each takes a `Job` and its own options, and returns a ranking."""
