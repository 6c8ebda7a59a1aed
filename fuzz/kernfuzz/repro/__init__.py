"""Turning a finding into a script that fails without kernfuzz."""
