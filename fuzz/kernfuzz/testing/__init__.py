"""kernfuzz under pytest: the corpus as tests, and a short run from an ordinary test."""
