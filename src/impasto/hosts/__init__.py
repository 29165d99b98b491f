"""Impasto inside other programs, all of which use torch. Private, but for `impasto.accelerate` and `impasto.restore`.

`adapter` runs the networks on a host's tensors, and `stand_in` decides when it may. The rest is a thin layer per host.
"""
