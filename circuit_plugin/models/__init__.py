"""Architectures as data, and loading Hugging Face models."""

from .architecture import Architecture
from .families import FAMILIES

__all__ = ["FAMILIES", "Architecture"]
