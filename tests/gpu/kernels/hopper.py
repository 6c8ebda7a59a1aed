"""An H100's tensor cores in numpy, bit for bit. The check `tensor-cores-model` holds this to the device.

The way that they add, and its figures, are known from Microsoft's MMA-Sim.
"""

import numpy as np

# By the operands' format: its least normal exponent, the terms in a block, and the bits kept below the top.
UNITS = {
    "float16": (-14, 16, 25),
    "bfloat16": (-126, 16, 25),
    "tf32": (-126, 8, 25),
    "float8_e4m3fn": (-6, 32, 13),
    "float8_e5m2": (-14, 32, 13),
}
NOWHERE = -500


def _exponents(values, least):
    return np.where(values == 0, NOWHERE, np.maximum(np.frexp(values)[1] - 1, least))


def _cut(values, exponents):
    return np.ldexp(np.trunc(np.ldexp(values, -exponents)), exponents)


def _keeping(values, bits):
    return _cut(values, _exponents(values, -126) - bits)


def product(a, b, kind, start=0.0):
    least, block, bits = UNITS[kind]
    a, b = (each.astype(np.float64) for each in (a, b))
    a, b = (_keeping(each, 10) for each in (a, b))  # only float32 has bits to lose
    total = np.zeros((len(a), b.shape[1])) + start
    for first in range(0, len(b), block):
        left, right = a[:, first : first + block, None], b[first : first + block]
        top = np.maximum((_exponents(left, least) + _exponents(right, least)).max(1), _exponents(total, -126))
        last = top - bits
        total = _keeping(_cut(left * right, last[:, None]).sum(1) + _cut(total, last), min(bits, 23))
    return total.astype(np.float32)


def promoted(a, b, kind, every):
    """With the sum moved to float32 registers after so many terms."""
    parts = (product(a[:, at : at + every], b[at : at + every], kind) for at in range(0, len(b), every))
    return sum(parts, np.zeros((len(a), b.shape[1]), np.float32))


def split(a, b):
    """A float32 product as three in tf32."""
    high_a, high_b = (((each.view(np.int32) + 2**12) & -(2**13)).view(np.float32) for each in (a, b))
    small = product(high_a, b - high_b, "tf32", product(a - high_a, high_b, "tf32"))
    return product(high_a, high_b, "tf32", small)
