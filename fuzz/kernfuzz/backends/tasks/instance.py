"""The task at given sizes: its model and its inputs, on the host or as shapes alone."""

import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import attrs
import torch
from torch.utils._pytree import tree_leaves

from kernfuzz.backends.references.torch_framework import HOST, Confined
from kernfuzz.backends.tasks.source import INIT_INPUTS, INPUTS, MODEL, NUMBERS, Reference

Sizes = Mapping[str, int]
Shape = tuple[int, ...]
META = torch.device("meta")
# The reference and the candidate are built after the same seed, as in KernelBench, so that they draw the
# same parameters.
BUILD_SEED = 42
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
_PRODUCTS = ("matmul", "mm", "linear", "conv", "einsum", "attention")
_CONVOLUTION = re.compile(r"conv(_transpose)?\dd")
# The truth keeps every window of a convolution. An element of one costs as much as this many operations.
WINDOW_WORK = 2


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _window_elements(name: str, args: tuple[Any, ...], options: dict[str, Any], result: Any) -> int:
    """Of a convolution. With few output channels and a wide filter, they are most of its cost."""
    given = dict(zip(("input", "weight", "bias", "stride"), args, strict=False)) | options
    taps, stride = given["weight"].shape[2:], given.get("stride", 1)
    axis = -len(taps) - 1
    elements: int = result.numel() // max(result.shape[axis], 1) * given["input"].shape[axis] * taps.numel()
    strides = [stride] if isinstance(stride, int) else stride
    # An output of a transposed one meets only the taps that lie a stride apart.
    return (
        elements // int(math.prod(strides) ** (len(taps) // len(strides)))
        if "transpose" in name
        else elements
    )


class _Measuring(Confined):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.elements = self.work = 0
        self.draws: list[Any] = []  # random tensors, as long as nothing has changed their values

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), options: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(function, types, args, options)
        name, made = getattr(function, "__name__", ""), [each.numel() for each in tensors_in(result)]
        converts = name in ("to", "half", "bfloat16", "float", "contiguous")
        if function in _DRAWS or (converts and any(args[0] is each for each in self.draws)):
            self.draws.append(result)
        elif args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
            self.draws = [each for each in self.draws if each is not args[0] or name == "requires_grad_"]
        self.elements, self.work = max([self.elements, *made]), self.work + sum(made)
        if made and any(word in name for word in _PRODUCTS) and len(operands := tensors_in(args)) > 1:
            # The multiplications of a matrix product, and near enough those of its relatives.
            self.work += math.isqrt(made[0] * operands[0].numel() * operands[1].numel())
        if _CONVOLUTION.fullmatch(name):
            self.work += WINDOW_WORK * _window_elements(name, args, options or {}, result)
        return result


class Instance:
    """Raises whatever the reference raises at these sizes."""

    def __init__(self, reference: Reference, sizes: Sizes, device: Any = HOST) -> None:
        self.mode = _Measuring(device)
        module = sys.modules["kernfuzz_reference"] = ModuleType("kernfuzz_reference")
        self._globals = vars(module)
        self._globals |= {NUMBERS: reference.numbers | dict(sizes), "__file__": str(reference.path)}
        with seeded(BUILD_SEED), self.mode:
            exec(reference.code, self._globals)

    def arguments(self) -> list[Any]:
        """Those of the model's constructor."""
        with seeded(BUILD_SEED), self.mode:
            arguments = self._globals.get(INIT_INPUTS, list)()
        if not isinstance(arguments, Iterable):
            raise TypeError(f"{INIT_INPUTS} must return a list of arguments, not {arguments!r}")
        return list(arguments)

    @functools.cached_property
    def model(self) -> Any:
        arguments = self.arguments()
        with seeded(BUILD_SEED), self.mode:
            return self._globals[MODEL](*arguments)

    def inputs(self, seed: int = 0) -> list[Any]:
        self.mode.draws = []
        with seeded(seed), self.mode:
            inputs = self._globals[INPUTS]()
        return [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)

    def forward(self, inputs: list[Any]) -> Any:
        model = self.model
        with torch.no_grad(), self.mode:
            return model(*inputs)


@attrs.frozen
class Measure:
    inputs: list[Shape]
    parameters: list[Shape]
    outputs: list[Shape]
    elements: int  # of the largest tensor
    work: int  # the elements of all of them, the products' multiplications and the convolutions' windows

    def figures(self) -> list[int]:
        """Every axis, and every product of neighbouring axes: what a kernel may have as a constant."""
        return [
            math.prod(shape[start:stop])
            for shape in (*self.inputs, *self.parameters, *self.outputs)
            for start in range(len(shape))
            for stop in range(start + 1, len(shape) + 1)
        ]


def _shapes(value: Any) -> list[Shape]:
    return [tuple(tensor.shape) for tensor in tensors_in(value)]


def measure(reference: Reference, sizes: Sizes, device: Any = META, *, forward: bool = True) -> Measure:
    """On the meta device nothing is allocated, but a reference that reads its values raises."""
    instance = Instance(reference, sizes, device)
    inputs, parameters = instance.inputs(), list(instance.model.state_dict().values())
    outputs = instance.forward(inputs) if forward else None
    return Measure(
        _shapes(inputs), _shapes(parameters), _shapes(outputs), instance.mode.elements, instance.mode.work
    )
