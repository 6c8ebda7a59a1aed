"""The processes that run kernels, and the handle that survives them."""
