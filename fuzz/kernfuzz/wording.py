"""Counts, shares and durations as a sentence has them."""

from decimal import Decimal


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Of a share below 1, to two digits. None is rounded up to the whole."""
    return f"{Decimal(f'{min(100 * share, 99):.2g}'):f}%"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
