"""The simulated GPU's generators. They draw as the CPU's do, and have the state of CUDA's.

That is a seed and an offset. A dropout kernel reads them for its own Philox stream, and moves the offset on.
"""

import struct
from typing import Any, Self

import torch
from torch._C import Generator as _Engine

from kernfuzz.backends.simulated.torch_mode import GPU, named_place
from kernfuzz.backends.simulated.torch_places import Place

_STATE = struct.Struct("<QQ")
# CUDA's offsets are multiples of this.
OFFSET_STEP = 4
# A state can be gone back to while it is among the latest that were read. Each takes 5 KiB.
KEPT_STATES = 1024


class _AnyGenerator(type(_Engine)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Engine)


class Generator(_Engine, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls) if named_place(device) is Place.GPU else _Engine(device)

    def __init__(self, device: Any = "cpu") -> None:
        self.also: tuple[Any, ...] = ()  # further engines that it stands for
        self._seed, self._offset = _Engine.initial_seed(self), 0
        self._engines: dict[tuple[int, int], list[bytes]] = {}  # by seed and offset
        self._seen = self._engine_states()

    @property
    def device(self) -> Any:
        return GPU

    def _engine_states(self) -> list[bytes]:
        with torch._C.DisableTorchFunction():
            return [_Engine.get_state(each).numpy().tobytes() for each in (self, *self.also)]

    def manual_seed(self, seed: int) -> Self:
        for engine in (self, *self.also):
            _Engine.manual_seed(engine, int(seed))
        self._seed, self._offset, self._seen = _Engine.initial_seed(self), 0, self._engine_states()
        return self

    def seed(self) -> int:
        return self.manual_seed(_Engine.seed(self)).initial_seed()

    def initial_seed(self) -> int:
        return int(self._seed)

    def get_offset(self) -> int:
        if (states := self._engine_states()) != self._seen:  # something was drawn
            self._offset, self._seen = self._offset + OFFSET_STEP, states
        self._engines.pop(key := (self._seed, self._offset), None)
        self._engines[key] = states
        if len(self._engines) > KEPT_STATES:
            del self._engines[next(iter(self._engines))]
        return self._offset

    def set_offset(self, offset: int) -> Self:
        if offset % OFFSET_STEP:
            raise RuntimeError(f"offset must be a multiple of {OFFSET_STEP}")
        with torch._C.DisableTorchFunction():
            for engine, state in zip(
                (self, *self.also), self._engines.get((self._seed, offset), ()), strict=False
            ):
                _Engine.set_state(engine, torch.frombuffer(bytearray(state), dtype=torch.uint8))
        self._offset, self._seen = offset, self._engine_states()
        return self

    def get_state(self) -> Any:
        state = bytearray(_STATE.pack(self._seed, self.get_offset()))
        return torch.frombuffer(state, dtype=torch.uint8)

    def set_state(self, new_state: Any) -> Self:
        if new_state.numel() != _STATE.size:
            raise RuntimeError(f"a GPU generator's state has {_STATE.size} bytes")
        seed, offset = _STATE.unpack(bytes(new_state.tolist()))
        return (self if seed == self._seed else self.manual_seed(seed)).set_offset(offset)


# With no generator named, torch draws from the host's.
DEFAULT = Generator("cuda")
DEFAULT.also = (torch.default_generator,)
