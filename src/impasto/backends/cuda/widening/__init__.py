"""Quantised weights that stay so on the card, and are widened into an op's scratch just before its product.

The kernel is bound by memory and is built by NVRTC, so it serves every card, and every product kernel follows it.
"""
