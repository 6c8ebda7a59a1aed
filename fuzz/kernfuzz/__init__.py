"""A differential fuzzer for accelerator kernels."""
