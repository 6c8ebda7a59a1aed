"""Readings of a graph: the forward bound, noisy reruns, gradients, and what an overflow reaches."""
