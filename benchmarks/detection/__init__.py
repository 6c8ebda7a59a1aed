"""Planted faults and correct kernels, put to kernfuzz and to three usual tests."""
