"""Ready-made truths in plain numpy."""
