"""FLUX.1 and the transformers that descend from it."""
