"""For `requires=`."""

from typing import Any

import kernfuzz as kf


def tpu_or_interpreter(device: Any) -> bool:
    """On a GPU, jax would hand a TPU's Pallas kernel to a compiler that rejects it."""
    return device.platform != "gpu" or kf.skip("it is written for a TPU; --device cpu interprets it")
