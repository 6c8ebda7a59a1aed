"""Torch extensions on the simulated GPU: built by the real nvcc, and linked to a runtime of our own."""
