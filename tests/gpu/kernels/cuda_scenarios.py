"""Fixed calls of the CUDA kernels of the families and of the detection benchmark.

`kernfuzz simulate cuda_scenarios.py GROUP FILE` saves the simulator's results.
"""

import sys

import numpy as np
import torch
from detection.planting import all_kernels

from kernfuzz.data.recipe import Case
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.expand import expand_inputs
from kernfuzz.generate.profile import space_of
from kernfuzz_targets import fast_weight, matmul

# A race or a stray access has no one result, and a misplaced barrier could hang the GPU. Such faults are
# never launched.
WELL_DEFINED = ("mismatch",)
PLANTED = [k.target for k in all_kernels("cuda_").values() if not k.twin or k.kinds == WELL_DEFINED]
FAMILIES = [matmul.matmul_tiled_cuda, matmul.matmul_transposed_cuda, matmul.matmul_reused_cuda]
# A torch extension takes about a minute to build, for each device, so those have a check of their own.
EXTENSIONS = [target for target in PLANTED if target.name.startswith("cuda_extension")]
KERNELS = [each for each in (*PLANTED, *FAMILIES, fast_weight.ttt_step_cuda) if each not in EXTENSIONS]
GROUPS = {"kernel": KERNELS, "extension": EXTENSIONS}

# Less than a warp, whole tiles, and several tiles with a tail. Any other dim has the first figure.
SIZES = (
    (3, {"cols": 7, "count": 9}),
    (32, {"cols": 256, "count": 512, "batch": 2, "heads": 2}),
    (37, {"cols": 517, "count": 1300, "k": 70, "depth": 70, "batch": 1, "heads": 3, "head_size": 129}),
)
# These only add and multiply, so on integers in [-8, 8) no result is rounded.
EXACT_OPS = ("row_sum", "running_sum", "matmul", "matmul_transposed", "histogram")
# Of the largest magnitude in a result. In float32, the assembler may fuse a product with a sum, a tensor
# core truncates its sums, and approximate math has its own last bits. In 16 bits that can move one rounding.
BOUNDS = {torch.float32: 2.0**-16, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}


def _cases(target):
    """Each with its name, and whether its arithmetic is exact."""
    space = space_of(target)
    for dtype in target.dtypes:
        for seed, (usual, special) in enumerate(SIZES):
            dims = {name: min(special.get(name, usual), dim.hi) for name, dim in target.dims.items()}
            case = Case(plain_recipe(space, dtype, dims, seed))
            yield f"{dtype} {dims}", case, False
            if target.op.name in EXACT_OPS:
                for name in (name for name, slot in space.slots.items() if "integers" in slot.patterns):
                    case = case.with_array(name, pattern="integers")
                yield f"{dtype} {dims} on integers", case, True


def _placed(value, device):
    if not isinstance(value, np.ndarray):
        return value
    wide = value.copy() if value.dtype.kind in "biu" else value.astype(np.float64)
    return torch.from_numpy(wide).to(getattr(torch, value.dtype.name)).to(device)


def results(target, device):
    """By case: the kernel's result, and whether it is exact."""
    found = {}
    for label, case, exact in _cases(target):
        inputs = {name: _placed(value, device) for name, value in expand_inputs(target, case).items()}
        found[label] = (target(**inputs).detach().cpu().contiguous(), exact)
    return found


def differing(got, expected, exact):
    """How many elements are further apart than they may be. A NaN always is."""
    if exact or got.dtype not in BOUNDS:
        bits = (each.reshape(-1, 1).view(torch.uint8) for each in (got, expected))
        return int((torch.ne(*bits).any(1) | got.isnan().flatten()).sum())
    allowed = BOUNDS[got.dtype] * expected.double().abs().max()
    return int((~((got.double() - expected.double()).abs() <= allowed)).sum())


if __name__ == "__main__":
    torch.save({target.name: results(target, "cuda") for target in GROUPS[sys.argv[1]]}, sys.argv[2])
