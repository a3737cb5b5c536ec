"""Circuits of features: ranking, connecting, evaluating and describing their nodes."""
