"""Dagster assets over circuit_plugin: prompts → activations → ranking → circuit → evaluation."""
