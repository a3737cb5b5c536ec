"""Circuits of sparse-autoencoder features, SHIFT, and behaviours found in raw text. The only importer of sae_lens."""
