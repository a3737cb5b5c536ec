"""The model that users hold, and the binding of a model to a task that methods and evaluation work on."""
