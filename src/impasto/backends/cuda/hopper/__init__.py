"""Kernels for compute capability 9.0, in CUDA C++ compiled by NVRTC.

Triton's tiles are powers of two while SD's widths are multiples of 160, and its blocks cannot share loads or sums.
"""
