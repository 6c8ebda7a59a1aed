"""Number formats, the error budget, comparisons and numpy truths."""
