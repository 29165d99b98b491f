"""FLUX.1 and FLUX.2, which share one design of transformer."""
