"""CUDA C++ through `kf.CudaKernel`. A fault is a template argument of a kernel in a .cu file beside this."""

from pathlib import Path

import torch

import kernfuzz as kf

from .. import ops
from ..planting import needs, planted

REDUCTIONS, ROWS, MATMULS, TENSOR_CORES = (
    Path(__file__).with_name(name).read_text()
    for name in ("cuda_reductions.cu", "cuda_rows.cu", "cuda_matmuls.cu", "cuda_tensor_cores.cu")
)
THREADS, WARP, TILE = 128, 32, 16  # as in the sources
DENSE = {"dtypes": ["float32"], "max_elements": 2**14, "contiguous": True}
PRODUCT = DENSE | {"max_elements": 2**12}
HALF_PRODUCT = PRODUCT | {
    "dtypes": ["float16"],
    "outputs": {"out": kf.Output(dtype="float32")},
    "precision": kf.Precision(compute="float32"),
}
# Adding a zero changes nothing, so in a shorter row no thread reads a sum that another one changes.
LOST_LEVEL = needs("shape overlap", lambda c: c.cols > 3, kind="race", cols=4)


def _kernel(source, name, fault):
    return kf.CudaKernel(source, f"{name}<{fault or 'none'}>")


def _tiles(size, tile):
    return -(-size // tile)


def _row_sums(name, fault, x, threads=THREADS):
    y = x.new_empty(len(x))
    _kernel(REDUCTIONS, name, fault).launch(len(x), threads, x, y, x.shape[1])
    return y


def _rows(name, fault, x, shared=0):
    y = torch.empty_like(x)
    _kernel(ROWS, name, fault).launch(len(x), THREADS, x, y, x.shape[1], shared=shared)
    return y


def _product(kernel, block, a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n, dtype=torch.float32)
    kernel.launch((_tiles(n, TILE), _tiles(m, TILE)), block, a, b, c, m, k, n)
    return c


@planted(
    ops.row_sum,
    "cuda",
    {
        "no_barrier_between_levels": LOST_LEVEL,
        "last_warp_in_step": LOST_LEVEL,
        "barrier_inside_the_branch": needs("overlap", kind="hang"),
        "idle_threads_store_nothing": needs("shape dirty", lambda c: c.cols < THREADS, kind="uninitialized"),
    },
    **DENSE,
)
def cuda_tree_sum(x, fault=""):
    return _row_sums("tree_sum", fault, x)


@planted(
    ops.row_sum,
    "cuda",
    {
        "idle_lanes_leave": needs("shape dirty", lambda c: c.cols < THREADS, kind="uninitialized"),
        "partials_of_absent_warps": needs("dirty", kind="uninitialized"),
    },
    **DENSE,
)
def cuda_shuffle_sum(x, fault=""):
    return _row_sums("shuffle_sum", fault, x)


@planted(
    ops.row_sum,
    "cuda",
    {
        "no_fence": needs("shape overlap", lambda c: c.cols > THREADS, kind="race", cols=THREADS + 1),
        "counter_never_reset": needs("order", kind="stale-state"),
    },
    **DENSE,
)
def cuda_last_block_sum(x, fault=""):
    rows, cols = x.shape
    y, parts = x.new_empty(rows), x.new_empty(rows, _tiles(cols, THREADS))
    _kernel(REDUCTIONS, "last_block_sum", fault).launch(parts.shape[::-1], WARP, x, y, parts, cols)
    return y


def _starts(case):
    """Of the first rows, in elements. Only their remainders by four matter."""
    return [case.placed("x").offset + row * case.cols for row in range(min(case.rows, 4))]


def _misaligned_vector(case):
    return case.cols > 3 and any(start % 4 for start in _starts(case))


def _ragged_row(case):
    return any(max(case.cols - -start % 4, 0) % 4 for start in _starts(case))


@planted(
    ops.row_sum,
    "cuda",
    {
        "alignment_assumed": needs("shape layout", _misaligned_vector, kind="out-of-bounds", cols=4),
        # Where the last row ends with a whole vector, the others only read into the next.
        "tail_as_a_vector": needs("shape layout", _ragged_row, kind="out-of-bounds mismatch"),
    },
    **DENSE,
)
def cuda_vector_sum(x, fault=""):
    return _row_sums("vector_sum", fault, x, WARP)


@planted(
    ops.running_sum,
    "cuda",
    {
        "one_barrier_a_step": needs("overlap", kind="race"),
        "carry_of_one_tile": needs(
            "shape", lambda c: c.cols > 2 * THREADS, kind="mismatch", cols=2 * THREADS + 1
        ),
    },
    **DENSE,
)
def cuda_block_scan(x, fault=""):
    return _rows("block_scan", fault, x)


@planted(ops.running_sum, "cuda", {"low_lanes_add_themselves": needs("shape", kind="mismatch")}, **DENSE)
def cuda_shuffle_scan(x, fault=""):
    return _rows("shuffle_scan", fault, x)


@planted(
    ops.softmax,
    "cuda",
    {
        "scratch_reused_at_once": needs("overlap", kind="race"),
        "shared_size_in_elements": needs("shape", kind="out-of-bounds"),
    },
    **DENSE,
)
def cuda_softmax(x, fault=""):
    return _rows("softmax", fault, x, x.shape[1] * (1 if fault == "shared_size_in_elements" else x.itemsize))


@planted(
    ops.histogram,
    "cuda",
    {
        "plain_increment": needs("duplicates overlap", lambda c: c.count > 1, kind="race", count=2),
        "merged_before_all_have_counted": needs(
            "values overlap", lambda c: c.count > 1 or (c.count and c.rows > 1), kind="race", count=2
        ),
        "one_bin_a_thread_cleared": needs(
            "shape dirty", lambda c: c.rows > THREADS, kind="uninitialized", rows=THREADS + 1
        ),
    },
    **DENSE,
)
def cuda_histogram(keys, bins, fault=""):
    y, blocks = keys.new_zeros(bins, dtype=torch.int64), max(_tiles(len(keys), 4 * THREADS), 1)
    _kernel(ROWS, "histogram", fault).launch(blocks, THREADS, keys, y, len(keys), bins)
    return y


@planted(
    ops.matmul,
    "cuda",
    {
        "no_barrier_after_the_product": needs("shape overlap", lambda c: c.k > TILE, kind="race", k=TILE + 1),
        "depth_unguarded": needs("shape", lambda c: c.k % TILE, kind="out-of-bounds", k=1),
    },
    **PRODUCT,
)
def cuda_tiled_matmul(a, b, fault=""):
    return _product(_kernel(MATMULS, "tiled", fault), (TILE, TILE), a, b)


@planted(
    ops.matmul,
    "cuda",
    {
        "prefetch_into_the_live_buffer": needs(
            "shape overlap", lambda c: c.k > 2 * TILE, kind="race", k=2 * TILE + 1
        )
    },
    **PRODUCT,
)
def cuda_double_buffered_matmul(a, b, fault=""):
    return _product(_kernel(MATMULS, "double_buffered", fault), (TILE, TILE), a, b)


@planted(
    ops.matmul,
    "cuda",
    {
        "last_copy_not_awaited": needs("overlap", lambda c: c.k, kind="race", k=1),
        "barrier_before_the_wait": needs("overlap", lambda c: c.k, kind="race", k=1),
    },
    **PRODUCT,
)
def cuda_pipelined_matmul(a, b, fault=""):
    return _product(_kernel(MATMULS, "pipelined", fault), (TILE, TILE), a, b)


@planted(
    ops.matmul,
    "cuda",
    # After a whole tile of the depth, the edge holds that tile's values.
    {"edges_not_zeroed": needs("shape dirty", lambda c: c.k % TILE, kind="uninitialized mismatch", k=1)},
    **HALF_PRODUCT,
)
def cuda_wmma_matmul(a, b, fault=""):
    return _product(_kernel(TENSOR_CORES, "fragments", fault), WARP, a, b)


@planted(
    ops.matmul,
    "cuda",
    {
        "right_not_transposed": needs("shape", lambda c: c.k > 1 or (c.k and c.n > 1), kind="mismatch", k=2),
        "rows_padded_by_one": needs("shape", lambda c: c.k, kind="out-of-bounds", k=1),
    },
    **HALF_PRODUCT,
)
def cuda_mma_matmul(a, b, fault=""):
    return _product(_kernel(TENSOR_CORES, "registers", fault), WARP, a, b)
