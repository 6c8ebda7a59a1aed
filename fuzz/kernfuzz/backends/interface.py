"""What the checks need of a framework."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

Arrays = dict[str, Any]
# Runs the kernel on these arguments, and gives its outputs by name.
Forward = Callable[[Arrays], Arrays]
# From upstream gradients by output name to gradients by input name; None where there is none.
Pullback = Callable[[Arrays], Arrays]


class Buffer(Protocol):
    """An array on the device, as the kernel gets it."""

    array: Any

    def refill(self, values: np.ndarray, layout: str, guard: int) -> bool:
        """Put new values in the same memory. False if they do not fit it."""

    def intact(self) -> bool:
        """Whether every byte is as it was placed."""

    def breached(self) -> bool:
        """Whether a write reached the far end of a guard band."""

    def changed(self) -> str | None:
        """What happened to the elements since they were placed, if anything."""

    def overrun(self) -> str | None:
        """What was written outside the elements, if anything."""


class Backend:
    """The defaults are those of a framework that runs on the host."""

    device = "cpu"
    # Whether its arrays can be written in place, and so be outputs, or be overwritten by a later call.
    writable = True
    # Whether host code sees a CUDA device that is not there.
    simulated = False

    def place(self, values: np.ndarray, layout: str, guard: int) -> Buffer:
        """Put values on the device in `layout`, with the byte `guard` in the gaps and on both sides."""
        raise NotImplementedError

    def to_numpy(self, value: Any) -> np.ndarray:
        """A dense copy on the host, bit for bit."""
        array = np.asarray(value)
        return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C")

    def reread(self, value: Any) -> np.ndarray | None:
        """An earlier call's result; or None if the framework has taken its memory back, and says so."""
        return self.to_numpy(value)

    def is_replayed_into(self, value: Any) -> bool:
        """Whether a result lies in a recorded graph's memory, which each replay writes by design."""
        return False

    def differentiate(
        self, forward: Forward, arguments: Arrays, wrt: Collection[str], mutated: Collection[str]
    ) -> tuple[Arrays, Pullback]:
        raise NotImplementedError

    def has_device(self, kind: str) -> bool:
        return self.device.partition(":")[0] == kind

    def narrows_integers(self, dtype: str) -> bool:
        """Whether, in a case of this dtype, 64-bit integers become 32-bit ones."""
        return False

    def switch_to(self, target: str) -> None:
        """Before a target's setup or kernel: the framework's global flags become as it left them."""

    def running(self, dtype: str, stress: bool) -> contextlib.AbstractContextManager[None]:
        """Surrounds the placing of a case's arrays and its calls."""
        return contextlib.nullcontext()

    def dirty(self, byte: int, sizes: Collection[int]) -> None:
        """Fill the memory that the framework's allocator would hand out next for these byte counts."""

    def check_launches(self) -> None:
        """Raises, once, if the device refused a launch."""

    def is_busy(self, outputs: Arrays) -> bool:
        """Whether a device other than the host is still working on these."""
        return False

    def wait(self) -> None:
        """Until the device is idle. Raises if its context is spoiled, or as `check_launches` does."""

    def forget_shapes(self) -> None:
        """Drop what was compiled for earlier shapes."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError)

    def excuse(self, error: BaseException) -> str | None:
        """Why an error out of a kernel is this backend's doing, if it is."""
        return None

    def own_dtype(self, name: str) -> Any:
        raise NotImplementedError

    def own_device(self) -> Any:
        return self.device

    def hardware(self) -> str:
        """The name of the device's model, where it is not the host's processor."""
        return ""

    def has_room(self, size: int) -> bool:
        """Whether this many bytes can be had on the device now."""
        try:
            self.dirty(0, [size])
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            return False
        return True
