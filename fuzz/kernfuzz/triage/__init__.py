"""The experiments that say what kind of fault a failure is, and what it needs."""
