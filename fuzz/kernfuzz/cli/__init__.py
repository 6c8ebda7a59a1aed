"""The `kernfuzz` command. This module imports next to nothing, so that Ctrl-C is handled from the start."""

import os
import signal


def _leave(number: int, frame: object) -> None:
    """Until a command has work to save. Every write is one rename, and workers end with this process."""
    os.write(2, b"error: interrupted\n")
    os._exit(2)


def main() -> None:
    previous = {number: signal.signal(number, _leave) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        from kernfuzz.cli.commands import run_command

        run_command()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
