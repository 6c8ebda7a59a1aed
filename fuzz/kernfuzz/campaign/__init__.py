"""Whole runs: fuzzing and replay, as a stream of events."""
