"""Kernels for where Triton is missing: RTX 20 and older, Windows as it comes, and the torches that hosts pin.

They need only what every CUDA build of torch brings. NVRTC compiles those that move memory, and cuBLASLt and torch's
cuDNN do the products.
"""
