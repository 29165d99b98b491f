"""Private. The CPU back end: plans lowered to the C++ kernels in native/."""
