"""Lowering and compiling for a device that is not here."""
