"""Triton's IR on the simulated GPU: text, then ops, then the scheduler's blocks of steps."""
