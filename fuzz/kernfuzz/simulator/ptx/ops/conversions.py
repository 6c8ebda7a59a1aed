"""Conversions between types."""

import ml_dtypes
import numpy as np

from kernfuzz.simulator.numbers import as_tf32, directed, nearest, saturated, widened
from kernfuzz.simulator.ptx.ir import Op
from kernfuzz.simulator.ptx.ops.floats import MODES, finished, flushed
from kernfuzz.simulator.ptx.ops.table import Form, Function, models
from kernfuzz.simulator.regions import BITS

_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_HALF_OF_TF32 = np.uint32(0x1000)


def _to_integers(op: Op, source: np.dtype, dtype: np.dtype) -> Function:
    saturates, flushes = op.word("sat"), op.word("ftz")
    if source.kind not in "iu":
        whole = _TO_WHOLE[op.word(*_TO_WHOLE)]
        # NaN is zero, unless either type has 64 bits: then it is the top bit alone.
        nan = np.array(2 ** (8 * dtype.itemsize - 1), BITS[dtype.itemsize]).view(dtype)

        def converted(x: np.ndarray) -> np.ndarray:
            result = saturated(whole(widened(flushed(x) if flushes else x)), dtype)
            return np.where(np.isnan(x), nan, result) if 8 in (source.itemsize, dtype.itemsize) else result

        return converted
    if not saturates:
        return np.asarray
    given, wanted = np.iinfo(source), np.iinfo(dtype)
    return lambda x: np.clip(x, max(given.min, wanted.min), min(given.max, wanted.max))


def _to_floats(op: Op, source: np.dtype, dtype: np.dtype) -> Function:
    mode = op.word(*MODES)
    if source.kind in "iu":
        op.word("ftz")
        wide = np.longdouble if source.itemsize == 8 and dtype.itemsize >= 4 else float
        return lambda x: directed(x.astype(wide), dtype, MODES[mode])
    if "tf32" in op.words and op.word("rna"):
        return lambda x: np.where(np.isfinite(x), as_tf32(x.view(np.uint32) + _HALF_OF_TF32), x)
    if "tf32" in op.words:
        raise op.refused()
    if whole := op.word(*_TO_WHOLE):
        return finished(op, lambda x: _TO_WHOLE[whole](widened(x)), dtype)
    if op.word("satfinite"):
        largest = float(ml_dtypes.finfo(dtype).max)
        return finished(op, lambda x: nearest(np.clip(widened(x), -largest, largest), dtype), dtype)
    return finished(op, widened, dtype, mode)


@models("cvt")
def _convert(op: Op) -> Form:
    if len(op.types) != 2:
        raise op.refused()
    result, source = op.types
    function = (_to_floats if result.is_float else _to_integers)(op, source.dtype, result.dtype)
    if result.packed > source.packed:  # the first source goes to the upper half
        return Form(
            lambda high, low: function(np.stack(np.broadcast_arrays(low, high), 1)), [source], [result]
        )
    return Form(function, [source], [result])
