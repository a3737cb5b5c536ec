"""SAEs: loading, training, attaching and checking them. The only importer of sae_lens."""
