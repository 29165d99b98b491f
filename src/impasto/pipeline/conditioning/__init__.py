"""Conditioners: what steers the denoiser beside the prompt. Each is one file."""
