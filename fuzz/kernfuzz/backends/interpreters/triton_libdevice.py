"""libdevice in Triton's interpreter. Its functions are empty until the compiler replaces them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernfuzz.declare.options import skip

called: set[str] = set()  # the functions that this process has computed


def compute_libdevice(libdevice: Any, refuse: Callable[[str], Any], called: set[str]) -> None:
    """Let the interpreter run libdevice's common functions: in float64, and rounded."""
    # Standalone scripts hold a copy of this function, so it uses nothing outside itself.
    import functools
    import math

    import numpy as np

    # numpy defines these as C does, at NaN and infinity too. The `fast_` forms have errors of their own.
    names = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 expm1 floor fmod
        hypot log log10 log1p log2 pow rint sin sinh sqrt tan tanh trunc"""
    functions = {name: getattr(np, name) for name in names.split()}
    functions |= {"erf": np.vectorize(math.erf, [float]), "rsqrt": lambda x: 1 / np.sqrt(x)}

    def compute(name: str, *operands: Any, **keywords: Any) -> Any:
        if name not in functions or keywords:
            refuse(f"the Triton interpreter does not implement libdevice's {name}")
        tensors = [operand for operand in operands if hasattr(operand, "handle")]
        if {str(tensor.dtype) for tensor in tensors} not in ({"fp32"}, {"fp64"}):
            refuse(f"in the Triton interpreter, libdevice's {name} takes only float32 or only float64")
        called.add(name)
        values = (x.handle.data if hasattr(x, "handle") else getattr(x, "value", x) for x in operands)
        like = sum(tensors[1:], tensors[0])  # for the broadcast type
        result = functions[name](*(np.asarray(value, float) for value in values))
        handle = type(like.handle)(result.astype(like.handle.data.dtype), like.handle.dtype)
        return type(like)(handle, like.type)

    for name in [name for name, value in vars(libdevice).items() if callable(value)]:
        setattr(libdevice, name, functools.partial(compute, name))


def implement(libdevice: ModuleType) -> None:
    compute_libdevice(libdevice, skip, called)
