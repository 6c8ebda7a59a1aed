"""CUDA C++ kernels, compiled by NVRTC and launched on torch tensors."""
