"""Pallas kernels to Mosaic, which is as far as jax goes without a TPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir, passmanager
from jax._src.pallas import mpmd, pallas_call
from jax.experimental import mosaic
from jax.experimental.pallas import tpu as pltpu

from kernfuzz.backends.interpreters import pallas_kernels
from kernfuzz.backends.offline.result import TPU, Counts, Listing, Lowered, no_counts
from kernfuzz.declare.options import skip

# A vector register holds this many 32-bit words, and twice the rows in 16 bits.
SUBLANES, LANES = 8, 128
# They name a value or its layout, and become no instruction by themselves.
_STRUCTURE = ("constant", "broadcast", "shape_cast", "bitcast", "memref_slice", "memref_squeeze")


def _registers(vector: Any) -> int:
    shape: list[int] = [1, 1, *vector.shape]
    *outer, rows, columns = shape
    bits = getattr(vector.element_type, "width", 32)
    packing = 32 // bits if 1 < bits < 32 else 1  # a mask takes the room of the words it selects
    return math.prod(outer) * math.ceil(rows / (SUBLANES * packing)) * math.ceil(columns / LANES)


def _count(operation: Any, counts: Counts) -> None:
    name, inner = operation.name, [op for region in operation.regions for block in region for op in block]
    for nested in inner:
        _count(nested.operation, counts)
    types = [value.type for value in (*operation.results, *operation.operands)]
    vectors = [kind for kind in types if isinstance(kind, ir.VectorType)]
    if "dma" in name:
        counts["dma"][name] += 1
    elif not vectors or inner or name.endswith((*_STRUCTURE, "yield")):
        if not name.startswith(("builtin.", "func.")):
            counts["other"][name] += 1
    elif access := next((word for word in ("load", "store") if word in name), None):
        counts[access][f"{name} {str(vectors[0]).removeprefix('vector')}"] += _registers(vectors[0])
    else:
        counts["compute"][name] += max(map(_registers, vectors))


def _listing(module: Any, name: str) -> Listing:
    counts = no_counts()
    with module.context:
        tidy = module.operation.clone(ip=False)  # by default the copy would join the module being built
        passmanager.PassManager.parse("builtin.module(canonicalize)").run(tidy)
        _count(tidy, counts)
        return Listing(name, str(tidy), counts)


def _stand_in(lowered: Lowered, primitive: Any, context: Any, *operands: Any, **parameters: Any) -> Any:
    """In place of a kernel on the host: lower it for a TPU, and give zeros, so that the adapter goes on."""
    options = parameters.get("compiler_params")
    if options is not None and not isinstance(options, pltpu.CompilerParams):
        skip("its Pallas kernel is written for a GPU")
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in context.avals_in]
    try:
        jax.jit(functools.partial(primitive.bind, **parameters)).trace(*shapes).lower(
            lowering_platforms=(TPU,)
        )
    except Exception as error:
        lowered.reject(error)
        raise
    zeros = mlir.lower_fun(lambda *_: [jnp.zeros(value.shape, value.dtype) for value in context.avals_out])
    return zeros(context, *operands)


def _as_on_a_tpu(*operands: Any, **branches: Callable[..., Any]) -> Any:
    if (branch := branches.get(TPU) or branches.get("default")) is None:
        skip("its platform_dependent has no branch for a TPU")
    return branch(*operands)


def _on_the_host(devices: Callable[..., Any], backend: Any = None) -> Any:
    """For `jax.devices(jax.default_backend())`."""
    return devices(None if backend == TPU else backend)


@contextlib.contextmanager
def intercepting(lowered: Lowered, platform: str) -> Iterator[None]:
    def record(lower: Callable[..., Any], *args: Any, **options: Any) -> Any:
        lowered.add(_listing(options["module"], options["kernel_name"]))
        return lower(*args, **options)

    # These are never undone: a worker that lowers kernels runs none.
    for primitive in (pallas_call.pallas_call_p, mpmd.mpmd_map_p):
        mlir.register_lowering(primitive, functools.partial(_stand_in, lowered, primitive), platform="cpu")
    pallas_kernels.intercept()
    jax.clear_caches()
    recorder = functools.partial(record, mosaic.lower_module_to_custom_call)
    with (
        mock.patch.object(jax, "default_backend", return_value=TPU),
        mock.patch.object(jax, "devices", functools.partial(_on_the_host, jax.devices)),
        mock.patch.object(jax.lax, "platform_dependent", _as_on_a_tpu),
        mock.patch.object(mosaic, "lower_module_to_custom_call", recorder),
        mock.patch.object(pallas_kernels, "rewrites", [lambda parameters: parameters | {"interpret": False}]),
    ):
        yield
