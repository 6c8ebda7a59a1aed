"""Kernels that take jax arrays, which are immutable and have no strides."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from kernfuzz.backends import sharing
from kernfuzz.backends.interface import Arrays, Backend, Buffer, Forward, Pullback
from kernfuzz.declare.options import skip
from kernfuzz.errors import HarnessError
from kernfuzz_oracles import is_float, numpy_dtype


class JaxBuffer:
    def __init__(self, values: np.ndarray, device: Any) -> None:
        self._values = values
        self.array = jax.device_put(values.copy(), device)  # on the CPU it may share the memory it is given

    def refill(self, values: np.ndarray, layout: str, guard: int) -> bool:
        return False

    def intact(self) -> bool:
        return self.changed() is None

    def breached(self) -> bool:
        return False

    def changed(self) -> str | None:
        if self.array.is_deleted():
            return "it was donated, and can no longer be used"
        return "its bytes changed" if np.asarray(self.array).tobytes() != self._values.tobytes() else None

    def overrun(self) -> str | None:
        return None


class JaxBackend(Backend):
    writable = False

    def __init__(self, device: Any, index: str = "") -> None:
        """`index` is the user's for the device, which has another number where it alone is visible."""
        self._device = device
        kind = {"gpu": "cuda"}.get(device.platform, device.platform)
        self.device = kind if kind == "cpu" else f"{kind}:{index or device.id}"

    def place(self, values: np.ndarray, layout: str, guard: int) -> Buffer:
        if values.dtype == np.float64 and not jax.config.jax_enable_x64:
            skip("a float64 array in a case of another dtype needs jax_enable_x64")
        return JaxBuffer(values, self._device)

    def differentiate(
        self, forward: Forward, arguments: Arrays, wrt: Collection[str], mutated: Collection[str]
    ) -> tuple[Arrays, Pullback]:
        def split(varied: Arrays) -> tuple[Arrays, Arrays]:
            outputs = forward(arguments | varied)
            floats = {name: out for name, out in outputs.items() if is_float(getattr(out, "dtype", "bool"))}
            return floats, {name: out for name, out in outputs.items() if name not in floats}

        floats, vjp, others = jax.vjp(split, {name: arguments[name] for name in wrt}, has_aux=True)

        def pullback(grad_out: Arrays) -> Arrays:
            zeros = {
                name: np.zeros(out.shape, out.dtype) for name, out in floats.items() if name not in grad_out
            }
            return dict(vjp(zeros | grad_out)[0])

        return floats | others, pullback

    def narrows_integers(self, dtype: str) -> bool:
        return dtype != "float64" and not jax.config.jax_enable_x64

    @contextlib.contextmanager
    def running(self, dtype: str, stress: bool) -> Iterator[None]:
        wide = jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext()
        with wide, jax.default_device(self._device):
            yield

    def dirty(self, byte: int, sizes: Collection[int]) -> None:
        if self.device != "cpu":
            jax.block_until_ready(
                [jax.device_put(np.full(size, byte, np.uint8), self._device) for size in sizes]
            )

    def is_busy(self, outputs: Arrays) -> bool:
        return self.device != "cpu" and not all(
            out.is_ready() for out in outputs.values() if hasattr(out, "is_ready")
        )

    def wait(self) -> None:
        if self.device != "cpu":  # a spoiled context fails any transfer
            jax.device_put(np.zeros(1, np.uint8), self._device).block_until_ready()

    def forget_shapes(self) -> None:
        jax.clear_caches()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError) or "Out of memory" in str(error)

    def own_dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def own_device(self) -> Any:
        return self._device

    def hardware(self) -> str:
        return "" if self.device == "cpu" else str(self._device.device_kind)


@functools.cache
def _start_up_error() -> str | None:
    """jax raises it only once. Asked again, it offers whatever had started by then, such as the CPU."""
    try:
        jax.devices()
    except RuntimeError as error:
        return str(error)
    return None


def open_device(device: str | None) -> Backend:
    if error := _start_up_error():
        raise HarnessError(f"jax cannot start: {error}")
    kind, _, index = (device or "").partition(":")
    try:
        return JaxBackend(jax.devices(kind or None)[sharing.local_index(device or "")], index)
    except RuntimeError as error:  # the platform is unknown, or is one that jax lets fail quietly
        skip(f"jax finds no {device} device: {error}")
    except IndexError:
        skip(f"jax finds no {device} device")
