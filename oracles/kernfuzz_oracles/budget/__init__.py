"""Arithmetic on values that carry an error radius, with the gradient of each step."""
