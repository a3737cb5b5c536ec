"""How work is bound to a model and a task, and carried out: here or on NDIF, within memory, and resumably."""
