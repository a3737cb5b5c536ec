"""What an audit has found: the history, baselines, verdicts, and who is told of them."""
