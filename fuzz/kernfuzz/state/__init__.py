"""Stored campaigns."""
