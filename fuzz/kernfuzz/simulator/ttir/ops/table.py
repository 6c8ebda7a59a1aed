"""The table of ops. An entry turns an op into a function of its operands' arrays."""

import enum
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from kernfuzz.simulator.ttir.ir import Op

Function = Callable[..., Any]
Builder = Callable[[Op], Function]


class Nature(enum.Enum):
    LANEWISE = enum.auto()  # a lane of the result depends on that lane of the operands alone
    PURE = enum.auto()  # with a region, its function takes the group first
    EFFECT = enum.auto()  # its function takes the group first


@attrs.frozen
class Entry:
    build: Builder  # may raise NotModelled
    nature: Nature
    in_memory: bool = False


OPS: dict[str, Entry] = {}


def models(*names: str, nature: Nature, in_memory: bool = False) -> Callable[[Builder], Builder]:
    def add(build: Builder) -> Builder:
        OPS.update(dict.fromkeys(names, Entry(build, nature, in_memory)))
        return build

    return add


def whole(array: np.ndarray, tile: tuple[int, ...], programs: int | None = None) -> np.ndarray:
    """With every lane of the tile spelled out."""
    shape = (programs or len(array), *tile)
    return array if array.shape == shape else np.broadcast_to(array, shape)
