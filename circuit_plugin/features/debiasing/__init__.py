"""SHIFT: taking from a linear probe the features that it should not rely on."""
