"""Arrays reach each framework bit for bit, in their strides, and come back."""

import numpy as np
import pytest

from kernfuzz.backends import open_backend
from kernfuzz.patterns.layouts import LAYOUTS, as_layout_holds, placement
from kernfuzz_oracles import numpy_dtype

GUARD = 0x7B


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_every_bit_pattern_makes_the_round_trip(name, dtype):
    width = numpy_dtype(dtype).itemsize
    values = np.arange(256**width).astype(f"u{width}").view(numpy_dtype(dtype))
    backend = open_backend(name, "cpu")
    array = backend.place(values, "dense", GUARD).array
    assert dtype in str(array.dtype)
    back = backend.to_numpy(array)
    assert (back.dtype, back.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_gets_the_strides_and_offset_of_the_layout(layout):
    values = as_layout_holds(np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5), layout)
    tensor, where = (
        open_backend("torch", "cpu").place(values, layout, GUARD).array,
        placement(layout, (2, 3, 4, 5)),
    )
    assert (tensor.stride(), tensor.data_ptr() % 512) == (where.strides, 4 * where.offset)
    assert (tensor.numpy() == values).all()


@pytest.mark.parametrize(("element", "place"), [(-1, "1 before its start"), (3, "in a gap"), (9, "1 past")])
def test_a_write_outside_the_elements_is_placed(element, place):
    buffer = open_backend("numpy", "cpu").place(np.ones((2, 3), np.float32), "sliced", GUARD)
    assert (buffer.intact(), buffer.overrun(), buffer.changed()) == (True, None, None)
    buffer.memory.view(np.float32)[buffer.band // 4 + element] = 0
    assert (buffer.intact(), buffer.changed()) == (False, None)
    assert place in buffer.overrun()
