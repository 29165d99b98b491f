"""Impasto inside other programs, all of which use torch. Only `impasto.accelerate` and `impasto.restore` are public.

`adapter` runs the networks on a host's tensors, and `takeover` decides when it may. The rest is a thin layer per host.
"""
