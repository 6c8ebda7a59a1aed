"""What a worker does with one case: truth, call, verdict."""
