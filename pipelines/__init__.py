"""Dagster over circuit_plugin's audits: assets, checks, a sensor and a schedule, and the commands that run them."""
