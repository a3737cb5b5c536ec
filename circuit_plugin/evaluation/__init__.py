"""Measuring circuits by really patching them."""
