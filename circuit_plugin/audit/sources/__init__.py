"""What an audit is of: its file, its checkpoints and their weights, and the store that results are kept in."""
