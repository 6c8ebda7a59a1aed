"""A torch reference as a truth: each ATen op that it runs is mapped onto the numpy front end."""

from kernfuzz.backends.torch_truth.truth import from_torch

__all__ = ["from_torch"]
