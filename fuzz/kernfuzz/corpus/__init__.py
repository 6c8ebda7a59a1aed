"""Saved findings."""
