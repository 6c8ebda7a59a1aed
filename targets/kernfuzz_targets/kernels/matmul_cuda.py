"""Launching the kernels of matmul.cu."""

from pathlib import Path
from typing import Any

import torch

import kernfuzz as kf

SOURCE = Path(__file__).with_name("matmul.cu").read_text()
TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16"}
TILE = 16
THREADS = 512


def _launch(
    name: str, grid: Any, block: Any, lhs: torch.Tensor, rhs: torch.Tensor, shared: int
) -> torch.Tensor:
    (rows, depth), columns = lhs.shape, rhs.shape[1]
    out = torch.empty(rows, columns, dtype=torch.float32, device=lhs.device)
    sizes = (rows, depth, columns, *lhs.stride(), *rhs.stride())
    kf.CudaKernel(SOURCE, name).launch(grid, block, lhs, rhs, out, *sizes, shared=shared)
    return out


def tiled(lhs: torch.Tensor, rhs: torch.Tensor) -> torch.Tensor:
    grid = (-(-rhs.shape[1] // TILE), -(-lhs.shape[0] // TILE))
    return _launch(f"tiled<{TYPES[lhs.dtype]}>", grid, (TILE, TILE), lhs, rhs, 0)


def resident(lhs: torch.Tensor, rhs: torch.Tensor, *, early_rows: int = 0) -> torch.Tensor:
    # One block for each multiprocessor leaves the operand in all of them, wherever the next kernel lands.
    blocks = torch.cuda.get_device_properties(lhs.device).multi_processor_count if lhs.is_cuda else 1
    return _launch(f"resident<{TYPES[lhs.dtype]}, {early_rows}>", blocks, THREADS, lhs, rhs, 4 * rhs.numel())
