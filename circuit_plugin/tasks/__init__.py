"""Prompt pairs: read from files or generated from templates, tokenised, and scored by metrics."""
