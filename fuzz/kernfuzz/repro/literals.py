"""Values as Python source. Arrays come back bit for bit, and text stays text."""

import ast
import base64
import math
import re
import textwrap
import zlib
from typing import Any

import numpy as np

from kernfuzz.errors import HarnessError
from kernfuzz_oracles import is_float

# More numbers than this are no longer read, only scrolled past.
MAX_LITERAL_ELEMENTS = 64
WIDTH = 100
_PACKED_LINES = re.compile(r",((?:\n +'[\w+/=]+')+)(?=\))")
_OWNERS = {"numpy": "ml_dtypes", "jax": "jnp"}


class Code(str):
    """Source, where it is part of a container that is about to be written out."""

    def __repr__(self) -> str:
        return str(self)


def quoted(text: str) -> str:
    """A string literal that keeps its lines."""
    escaped = "".join(c if c == "\n" or (c.isprintable() and c != "\\") else repr(c)[1:-1] for c in text)
    mark = "'" if '"""' in text else '"'
    escaped = escaped.replace(mark * 3, f"\\{mark}" * 3)
    return mark * 3 + escaped + "\n" * (not escaped.endswith("\n")) + mark * 3


def docstring(text: str) -> str:
    lines = (part for line in text.split("\n") for part in textwrap.wrap(line, WIDTH) or [""])
    return quoted("\n".join(lines))


def with_data_last(code: str) -> str:
    """The code with its packed arrays moved below it, out of a reader's way."""
    blocks: dict[str, str] = {}

    def moved(match: re.Match[str]) -> str:
        block = "".join(f"    {line}\n" for line in match[1].split())
        return ", " + blocks.setdefault(block, f"DATA_{len(blocks) + 1}")

    code = _PACKED_LINES.sub(moved, code)
    return "\n\n\n".join([code, *(f"{name} = (\n{block})" for block, name in blocks.items())])


def _is_native(dtype: np.dtype) -> bool:
    return not dtype.name.startswith(("bfloat", "float8"))


def dtype_source(dtype: np.dtype, backend: str = "numpy") -> str:
    if backend == "torch":
        return f"torch.{dtype.name}"
    return f"{'np' if _is_native(dtype) else _OWNERS[backend]}.{dtype.name.replace('bool', 'bool_')}"


def value_source(value: Any, backend: str = "numpy") -> str:
    if isinstance(value, np.ndarray):
        return array_source(value, backend)
    if isinstance(value, np.generic):
        return value_source(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "np.inf", "-inf": "-np.inf", "nan": "np.nan"}[str(value)]
    if type(value) is list:
        return f"[{', '.join(map(value_source, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(value_source, value))}{',' * (len(value) == 1)})"
    if type(value) is dict:
        return "{" + ", ".join(f"{value_source(k)}: {value_source(v)}" for k, v in value.items()) + "}"
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise HarnessError(
            f"an input of type {type(value).__name__} cannot be written as a literal"
        ) from None
    return repr(value)


def _numbers(array: np.ndarray) -> np.ndarray | None:
    """The shortest numbers that give the array's bits back. None do for a NaN with a payload."""
    if not is_float(array.dtype):
        return array
    with np.errstate(all="ignore"):
        shown = array if _is_native(array.dtype) else array.astype(np.float32)
        numbers = np.array([float(str(number)) for number in shown.flat]).reshape(array.shape)
        return numbers if numbers.astype(array.dtype).tobytes() == array.tobytes() else None


def _wrapped(text: str) -> str:
    return "\n    ".join(textwrap.wrap(text, WIDTH, break_on_hyphens=False, break_long_words=False))


def _packed(array: np.ndarray, backend: str) -> str:
    text = base64.b64encode(zlib.compress(array.tobytes())).decode()
    lines = "".join(f"\n    {text[start : start + WIDTH]!r}" for start in range(0, len(text), WIDTH))
    if backend != "torch":
        source = f"unpack({dtype_source(array.dtype, backend)}, {array.shape},{lines})"
        return f"jnp.asarray({source})" if backend == "jax" else source
    if _is_native(array.dtype):
        return f"torch.from_numpy({_packed(array, 'numpy')})"
    return f"{_packed(array.view(f'i{array.itemsize}'), 'torch')}.view(torch.{array.dtype.name})"


def array_source(array: np.ndarray, backend: str = "numpy") -> str:
    """A dense array of the backend, on its default device."""
    module, dtype = {"numpy": "np", "jax": "jnp"}.get(backend, backend), dtype_source(array.dtype, backend)
    if array.size == 0:
        return f"{module}.zeros({array.shape}, dtype={dtype})"
    first = array.reshape(-1)[:1]
    constant = array.size > 4 and array.tobytes() == first.tobytes() * array.size
    if constant and (number := _numbers(first)) is not None:
        return f"{module}.full({array.shape}, {value_source(number.item())}, dtype={dtype})"
    if array.size > MAX_LITERAL_ELEMENTS or (numbers := _numbers(array)) is None:
        return _packed(array, backend)
    function = "tensor" if backend == "torch" else "array"
    return _wrapped(f"{module}.{function}({value_source(numbers.tolist())}, dtype={dtype})")


def allowance_source(allowed: np.ndarray) -> str:
    """Rounded up to about four digits, so that the script never rejects what the budget allows."""
    if allowed.size <= MAX_LITERAL_ELEMENTS or (allowed == allowed.flat[0]).all():
        distinct, places = np.unique(allowed, return_inverse=True)
        rounded = np.array([float(f"{float(each) * 1.0005:.4g}") for each in distinct])
        if rounded.size == 1:
            return value_source(rounded.item())
        return array_source(rounded[places].reshape(allowed.shape))
    mantissa, exponent = np.frexp(allowed)
    return array_source(np.ldexp(np.ceil(mantissa * 2**11) / 2**11, exponent))
