"""Numbering a kernel's registers and constants."""

from typing import Any

import numpy as np

from kernfuzz.simulator.code import RESERVED_REGISTERS
from kernfuzz.simulator.ptx.ir import Register


class Registers:
    def __init__(self) -> None:
        self.initial: list[np.ndarray | None] = [None] * RESERVED_REGISTERS
        self.held: list[np.dtype | None] = [
            None
        ] * RESERVED_REGISTERS  # None for the several results of a step
        self._numbers: dict[Any, int] = {}

    def add(self, held: np.dtype | None, constant: np.ndarray | None = None) -> int:
        self.initial.append(constant)
        self.held.append(held)
        return len(self.held) - 1

    def of(self, register: Register) -> int:
        if register not in self._numbers:
            self._numbers[register] = self.add(register.held)
        return self._numbers[register]

    def constant(self, value: np.ndarray) -> int:
        if (key := (value.dtype, value.item())) not in self._numbers:
            self._numbers[key] = self.add(value.dtype, value)
        return self._numbers[key]
