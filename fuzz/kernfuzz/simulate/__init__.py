"""Running any Python program on the simulated GPU, with no declaration."""
