"""Row scatter for a GPU, in Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def scatter_rows_kernel(  # type: ignore[no-untyped-def]
    table,
    rows,
    updates,
    count,
    width,
    table_row,
    table_column,
    rows_step,
    updates_row,
    updates_column,
    LAST_WINS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    update = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + update * rows_step).to(tl.int64)
    if LAST_WINS:
        rivals = tl.zeros([BLOCK], tl.int32)
        for start in range(tl.program_id(0) + 1, count, BLOCK):
            later = (start + tl.arange(0, BLOCK)).to(tl.int64)
            rivals += (tl.load(rows + later * rows_step, later < count, other=-1) == row).to(tl.int32)
        if tl.sum(rivals) > 0:
            return
    for start in range(0, width, BLOCK):
        columns = (start + tl.arange(0, BLOCK)).to(tl.int64)
        values = tl.load(updates + update * updates_row + columns * updates_column, columns < width)
        tl.store(table + row * table_row + columns * table_column, values, columns < width)


def scatter_rows(
    table: torch.Tensor, rows: torch.Tensor, updates: torch.Tensor, last_wins: bool = False
) -> None:
    """One program an update, in place.

    Two programs with one row race, and their warps may each win a part of it. With `last_wins`, an update
    that a later one would overwrite is not stored.
    """
    strides = (*table.stride(), *rows.stride(), *updates.stride())
    scatter_rows_kernel[(len(rows),)](table, rows, updates, *updates.shape, *strides, last_wins, BLOCK)
