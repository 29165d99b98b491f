"""Impasto: a fast Stable Diffusion inference engine."""
