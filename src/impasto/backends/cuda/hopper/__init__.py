"""Kernels for compute capability 9.0, in CUDA C++ compiled by NVRTC.

Triton's tiles are powers of two, and SD's widths are multiples of 160; it also has no clusters that share loads or sums.
"""
