"""Turns prompts into CLIP token ids and weights. This package is private."""
