"""The state of the simulated GPU between launches."""

import numpy as np

# Of shared memory, beyond what a block may ask for. Cooperative groups keep their barriers there.
RESERVED_BYTES = 1024


class Multiprocessors:
    """What outlasts a launch: each one's shared memory, and the byte that undefined values are made of."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size, self.undefined = count, size, 0
        self._bytes, self._due = np.zeros((count, size + RESERVED_BYTES), np.uint8), 0

    def dirty(self, byte: int) -> None:
        """As on a GPU, a zero leaves shared memory as it is."""
        self.undefined, self._due = byte, byte or self._due

    @property
    def shared(self) -> np.ndarray:
        if self._due:
            self._bytes.fill(self._due)
            self._due = 0
        return self._bytes
