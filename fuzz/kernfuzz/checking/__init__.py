"""`kernfuzz check`: a verdict on each candidate for a task."""
