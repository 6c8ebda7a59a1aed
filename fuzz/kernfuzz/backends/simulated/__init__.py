"""The simulated GPU as frameworks meet it: Triton's driver, and torch's CUDA device."""
