"""The back end for a CPU: the C++ kernels in csrc/, and the layouts that they read."""
