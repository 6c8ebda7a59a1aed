"""Scattering rows into a table, and lanes within a row."""

from typing import Any

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import scatter as truths
from kernfuzz_targets.requirements import tpu_or_interpreter

HEIGHT, WIDTH, COUNT = kf.Dim("height", 1, 512), kf.Dim("width", 1, 1024), kf.Dim("count", 0, 256)
TABLE, UPDATES = kf.Tensor(HEIGHT, WIDTH), kf.Tensor(COUNT, WIDTH)

row_scatter = kf.op(
    table=TABLE, rows=kf.Indices(COUNT, below=HEIGHT, dtype="int32", unique=True), updates=UPDATES
)(truths.row_scatter)


@kf.op(table=TABLE, rows=kf.Indices(COUNT, below=HEIGHT, dtype="int32"), updates=UPDATES)
def contested_row_scatter(table: Any, rows: Any, updates: Any) -> Any:
    return kf.any_winner(table, rows, updates)


SIZES = {"height": 64, "width": 128}
DISTINCT = kf.Example(dims=SIZES, inputs={"rows": [5, 3, 60, 0, 17, 42, 9, 63]})
ROW_17_TWICE = kf.Example(
    dims=SIZES, inputs={"rows": [5, 3, 60, 0, 17, 17, 9, 63]}, dtype="float32", repeats=20
)
# On a GPU, a launch must be this crowded before rows mix.
CROWDED = kf.Example(dims=SIZES | {"count": 256}, dtype="float32", repeats=200)

# An interpreter spends milliseconds on every DMA or program, which is what bounds `count`.
PALLAS: dict[str, Any] = {
    "backend": "jax",
    "requires": tpu_or_interpreter,
    "dims": {"width": kf.Dim("width", 128, 512, multiple_of=128), "count": kf.Dim("count", 1, 64)},
    "max_elements": 2**20,
}
TRITON: dict[str, Any] = {"backend": "torch", "mutates": "table", "max_elements": 2**21}
CORRECT: dict[str, Any] = {"nonfinite": True, "deterministic": True}
TRITON_DTYPES = ["float32", "float16", "bfloat16"]


def _pallas(table: Any, rows: Any, updates: Any, last_wins: bool = False) -> Any:
    from kernfuzz_targets.kernels import scatter_pallas

    return scatter_pallas.scatter_rows(table, rows, updates, last_wins)


def _triton(table: Any, rows: Any, updates: Any, last_wins: bool = False) -> None:
    from kernfuzz_targets.kernels import scatter_triton

    scatter_triton.scatter_rows(table, rows, updates, last_wins)


@kf.target(row_scatter, examples=[DISTINCT], **PALLAS, **CORRECT)
def row_scatter_pallas(table: Any, rows: Any, updates: Any) -> Any:
    return _pallas(table, rows, updates)


@kf.target(row_scatter, dtypes=TRITON_DTYPES, requires="triton", examples=[DISTINCT], **TRITON, **CORRECT)
def row_scatter_triton(table: Any, rows: Any, updates: Any) -> None:
    _triton(table, rows, updates)


@kf.target(contested_row_scatter, examples=[ROW_17_TWICE], **PALLAS, **CORRECT)
def row_scatter_last_wins_pallas(table: Any, rows: Any, updates: Any) -> Any:
    return _pallas(table, rows, updates, last_wins=True)


@kf.target(
    contested_row_scatter,
    dtypes=TRITON_DTYPES,
    requires="triton",
    examples=[ROW_17_TWICE],
    **TRITON,
    **CORRECT,
)
def row_scatter_last_wins_triton(table: Any, rows: Any, updates: Any) -> None:
    _triton(table, rows, updates, last_wins=True)


@row_scatter_last_wins_pallas.check
@row_scatter_last_wins_triton.check
def the_last_update_wins(result: Any, table: Any, rows: Any, updates: Any) -> bool:
    return np.array_equal(result, truths.row_scatter(table, rows, updates), equal_nan=True)


@kf.target(contested_row_scatter, examples=[ROW_17_TWICE], **PALLAS)
def faulty_row_scatter_pallas(table: Any, rows: Any, updates: Any) -> Any:
    """The kernel for distinct rows, given duplicates: two DMAs to one row race."""
    return _pallas(table, rows, updates)


# Triton's interpreter runs one program at a time, so it would pass this kernel. A simulated GPU will do.
@kf.target(contested_row_scatter, requires=["triton", "cuda"], examples=[ROW_17_TWICE, CROWDED], **TRITON)
def faulty_row_scatter_triton(table: Any, rows: Any, updates: Any) -> None:
    """The kernel for distinct rows, given duplicates: a row may end as a mixture."""
    _triton(table, rows, updates)


SUBLANES, LANES = kf.Dim("sublanes", 8, 128, multiple_of=8), 128

lane_scatter = kf.op(
    x=kf.Tensor(SUBLANES, LANES), lanes=kf.Indices(SUBLANES, LANES, below=LANES, dtype="int32", unique=True)
)(truths.lane_scatter)

ONE_REGISTER = kf.Example(dims={"sublanes": 8})


@kf.target(
    lane_scatter,
    backend="jax",
    requires=lambda device: (
        device.platform == "cpu" or kf.skip("it does not lower, so only an interpreter runs it")
    ),
    examples=[ONE_REGISTER],
    lowers={"tpu": False},
    **CORRECT,
)
def lane_scatter_set_pallas(x: Any, lanes: Any) -> Any:
    from kernfuzz_targets.kernels import scatter_pallas

    return scatter_pallas.set_lanes(x, lanes)


@kf.target(lane_scatter, backend="jax", requires=tpu_or_interpreter, examples=[ONE_REGISTER], **CORRECT)
def lane_scatter_gather_pallas(x: Any, lanes: Any) -> Any:
    from kernfuzz_targets.kernels import scatter_pallas

    inverse = np.argsort(np.asarray(lanes), axis=1).astype(np.int32)
    return scatter_pallas.gather_lanes(x, inverse)


@kf.target(lane_scatter, backend="jax", requires=tpu_or_interpreter)
def faulty_lane_scatter_pallas(x: Any, lanes: Any) -> Any:
    """Gathers by the permutation and not by its inverse, which is right for reversals and swaps."""
    from kernfuzz_targets.kernels import scatter_pallas

    return scatter_pallas.gather_lanes(x, lanes)
