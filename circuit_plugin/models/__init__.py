"""Architectures as data, and loading Hugging Face models."""

from .architecture import FAMILIES, Architecture

__all__ = ["FAMILIES", "Architecture"]
