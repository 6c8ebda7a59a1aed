"""A differential fuzzer for accelerator kernels. The names here are its public API."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernfuzz.backends.cuda.kernel import CudaKernel
    from kernfuzz.backends.front_ends import from_jax, from_torch
    from kernfuzz.declare.criteria import ErrorRatio, Finite, RelMax
    from kernfuzz.declare.inputs import Choice, Derived, DType, Indices, Offsets, Seed, Tensor
    from kernfuzz.declare.op import op
    from kernfuzz.declare.options import Example, Input, Out, Output, skip
    from kernfuzz.declare.sizes import Dim, Shape
    from kernfuzz.declare.sweep import Sweep
    from kernfuzz.declare.target import target
    from kernfuzz.generate.strategy import cases
    from kernfuzz.pairing.pair import pair
    from kernfuzz.testing.brief_run import fuzz
    from kernfuzz_oracles import (
        DeclarationError,
        Format,
        Precision,
        any_winner,
        assume,
        cast,
        erf,
        opaque,
        unspecified,
    )

__all__ = [
    "Choice",
    "CudaKernel",
    "DType",
    "DeclarationError",
    "Derived",
    "Dim",
    "ErrorRatio",
    "Example",
    "Finite",
    "Format",
    "Indices",
    "Input",
    "Offsets",
    "Out",
    "Output",
    "Precision",
    "RelMax",
    "Seed",
    "Shape",
    "Sweep",
    "Tensor",
    "any_winner",
    "assume",
    "cases",
    "cast",
    "erf",
    "from_jax",
    "from_torch",
    "fuzz",
    "op",
    "opaque",
    "pair",
    "skip",
    "target",
    "unspecified",
]

# Each name is imported on first use, because every pytest run imports this package for its plugin.
_NAMES_BY_MODULE = {
    "kernfuzz.backends.cuda.kernel": "CudaKernel",
    "kernfuzz.backends.front_ends": "from_jax from_torch",
    "kernfuzz.declare.criteria": "ErrorRatio Finite RelMax",
    "kernfuzz.declare.inputs": "Choice Derived DType Indices Offsets Seed Tensor",
    "kernfuzz.declare.op": "op",
    "kernfuzz.declare.options": "Example Input Out Output skip",
    "kernfuzz.declare.sizes": "Dim Shape",
    "kernfuzz.declare.sweep": "Sweep",
    "kernfuzz.declare.target": "target",
    "kernfuzz.generate.strategy": "cases",
    "kernfuzz.pairing.pair": "pair",
    "kernfuzz.testing.brief_run": "fuzz",
    "kernfuzz_oracles": "DeclarationError Format Precision any_winner assume cast erf opaque unspecified",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                return globals().setdefault(name, getattr(importlib.import_module(module), name))
        raise AttributeError(f"module 'kernfuzz' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
