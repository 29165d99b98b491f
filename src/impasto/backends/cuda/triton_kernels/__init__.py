"""Triton kernels for any card from the RTX 30 series on.

Batch, picture size and prompt length are run-time arguments that no kernel is specialised on, so a new size compiles
nothing. Channel counts belong to the architecture, and may be constants.
"""
