"""Lowering a target's kernels for an accelerator that is not here."""
