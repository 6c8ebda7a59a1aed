"""A differential fuzzer for accelerator kernels. The names here are its public API."""

from kernfuzz.cuda.kernel import CudaKernel
from kernfuzz.declare.inputs import Choice, Derived, DType, Indices, Offsets, Seed, Tensor
from kernfuzz.declare.op import op
from kernfuzz.declare.options import Example, Input, Out, Output, skip
from kernfuzz.declare.sizes import Dim, Shape
from kernfuzz.declare.target import target
from kernfuzz.generate.strategy import cases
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
    "Example",
    "Format",
    "Indices",
    "Input",
    "Offsets",
    "Out",
    "Output",
    "Precision",
    "Seed",
    "Shape",
    "Tensor",
    "any_winner",
    "assume",
    "cases",
    "cast",
    "erf",
    "op",
    "opaque",
    "skip",
    "target",
    "unspecified",
]
