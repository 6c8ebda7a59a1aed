"""Where Triton's interpreter differs from a GPU. Each difference is mended or skipped, never judged."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from kernfuzz.backends.interpreters.imports import wrap
from kernfuzz.declare.options import skip
from kernfuzz_oracles import numpy_dtype

# The interpreter holds these formats as unsigned integers, and computes on them as such.
_CARRIED = {"bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
_PLAIN = {"fp16": "float16", "fp32": "float32", "fp64": "float64"}
_ARITHMETIC = (
    "binary_op",
    "unary_op",
    "create_clampf",
    "create_fma",
    "create_dot",
    "create_dot_scaled",
    "create_erf",
    "create_rsqrt",
    "create_atomic_rmw",
)
# What the interpreter says of programs that the compiler accepts.
_REFUSALS = {
    "Did you forget to add @triton.jit": "libdevice, or builtins imported by name",
    "must be visible from within jit'd function": "kernels that do not import triton.language",
    "Multiple assignments are not supported": "chained assignments",
    "overflow to signed inf": "a float16 atomic sum that overflows",
}


def _carried(dtype: Any) -> str | None:
    name = str(getattr(dtype, "scalar", ""))
    return _CARRIED.get(name, name if name.startswith("fp8") else None)


def _arithmetic(operation: Callable[..., Any], owner: Any, *operands: Any, **options: Any) -> Any:
    for operand in operands:
        for value in operand if isinstance(operand, tuple) else (operand,):
            if name := _carried(getattr(value, "dtype", None)):
                skip(f"the Triton interpreter's {name} arithmetic is wrong")
    return operation(owner, *operands, **options)


def _cast(convert: Callable[..., Any], builder: Any, source: Any, to: Any, *rounding: Any) -> Any:
    old, new = str(source.dtype.scalar), str(to.scalar)
    if name := _carried(to):
        skip(f"the Triton interpreter rounds wrongly when it casts to {name}")
    if old in _CARRIED and new in _PLAIN:  # its own widening misreads subnormals and fp8's NaN
        return type(source)(source.data.view(numpy_dtype(_CARRIED[old])).astype(_PLAIN[new]), to.scalar)
    if name := _carried(source.dtype):
        skip(f"the Triton interpreter cannot cast {name} to {new}")
    if rounding:
        skip("the Triton interpreter rounds wrongly when a cast names its rounding mode")
    return convert(builder, source, to)


def guard(interpreter: ModuleType) -> None:
    builder, language = interpreter.InterpreterBuilder, interpreter.tl
    for name in _ARITHMETIC:
        wrap(builder, name, _arithmetic)
    for reduction in (interpreter.ReduceOps, interpreter.ScanOps):
        wrap(reduction, "apply_impl", _arithmetic)
    for name in ("cast_impl", "create_fp_to_fp"):
        wrap(builder, name, _cast)

    def argument(convert: Callable[..., Any], value: Any) -> Any:
        # Compiled, a float argument is a float32. Left as Python's, it would take the other operand's type.
        if isinstance(value, float):
            handle = interpreter.TensorHandle(np.array([value], np.float32), language.float32)
            return language.tensor(handle, language.float32)
        return convert(value)

    def patch_tensor(patch: Callable[..., Any], tensor: Any, *scope: Any) -> None:
        # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    wrap(interpreter, "_implicit_cvt", argument)
    wrap(interpreter, "_patch_lang_tensor", patch_tensor)


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def skip_if_unimplemented(error: Exception) -> None:
    import triton.language

    cause = _first_cause(error)
    if isinstance(cause, NotImplementedError):
        skip(f"the Triton interpreter does not implement this: {cause}")
    for text, feature in _REFUSALS.items():
        if text in str(cause):
            skip(f"the Triton interpreter does not implement {feature}")
    if isinstance(cause, AttributeError) and cause.name:
        if type(cause.obj).__name__ == "InterpreterBuilder":
            skip(f"the Triton interpreter does not implement {cause.name}")
        if isinstance(cause.obj, int) and (
            cause.name == "dtype" or hasattr(triton.language.tensor, cause.name)
        ):
            skip(f"in the Triton interpreter a loop's counter is a Python int, which has no .{cause.name}")
