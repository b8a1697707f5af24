"""The back end for one NVIDIA GPU: the CUDA kernels in csrc/, and how they are launched."""
