"""What users hold: the model that `load` gives, and its nodes, receivers and circuits in their own traces."""
