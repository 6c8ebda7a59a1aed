"""After an edit to anything that a Triton kernel reaches, the next run executes the new kernel."""

import os

import pytest

pytest.importorskip("triton")

HELPERS = """
import triton
import triton.language as tl

FACTOR = tl.constexpr({two})
STORED = tl.{float32}

@triton.jit
def doubled(x):
    return x * {two}

class Settings:
    factor = tl.constexpr({two})
"""
KERNELS = """
import dataclasses

import torch
import triton
import triton.language as tl
from triton.language import {maximum} as larger

import helpers

DEFAULT, HELD = {two}, tl.{float32}

@triton.jit
def by_default(x, factor: tl.constexpr = DEFAULT):
    return x * factor

@dataclasses.dataclass(frozen=True)
class Options:
    unused: int = 0
    factor = {two}

def launch(name, kernel, given):
    x = torch.linspace(1.1, 9, 8, device="cuda")
    kernel[(1,)](x, out := torch.empty_like(x), given)
    print(name, "doubles" if torch.equal(out, 2 * x) else "does not")
"""
KERNEL = """
@triton.jit
def {name}(X, OUT, GIVEN: tl.constexpr):
    x = tl.load(X + tl.arange(0, 8))
    tl.store(OUT + tl.arange(0, 8), {result})

launch("{name}", {name}, {given})
"""
# By name: what the kernel stores, and its constexpr argument.
EDITED = {
    "other_modules_constant": ("x * helpers.FACTOR", "0"),
    "named_by_a_string": ("x * getattr(helpers, 'FACTOR')", "0"),
    "class_attribute": ("x * helpers.Settings.factor", "0"),
    "global_dtype": ("(x * 2).to(HELD)", "0"),
    "other_modules_dtype": ("(x * 2).to(helpers.STORED)", "0"),
    "helpers_default": ("by_default(x)", "0"),
    "aliased_builtin": ("larger(x, x * 2)", "0"),
    "function_in_a_tuple": ("GIVEN[0](x)", "(helpers.doubled,)"),
    "attribute_of_an_argument": ("x * GIVEN.factor", "Options()"),
}
ALL = EDITED | {"untouched": ("x * 2", "0")}
RIGHT = {"two": "2.0", "float32": "float32", "maximum": "maximum"}
WRONG = {"two": "3.0", "float32": "int32", "maximum": "minimum"}


def run(project, words):
    kernels = (KERNEL.format(name=name, result=result, given=given) for name, (result, given) in ALL.items())
    project.write(HELPERS.format(**words), "helpers.py")
    project.write(KERNELS.format(**words) + "".join(kernels))
    variables = {"TRITON_CACHE_DIR": str(project.path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    ran = project("simulate", "kernels.py", env=os.environ | variables)
    assert ran.code == 0, ran.output
    return {name for name in ALL if f"{name} doubles" in ran.output}, len(project.files("cache"))


def test_an_edit_is_compiled_and_an_unchanged_kernel_is_not(kernfuzz):
    doubling, files = run(kernfuzz, RIGHT)
    assert doubling == set(ALL) and files >= len(ALL)
    assert run(kernfuzz, RIGHT) == (doubling, files)
    assert run(kernfuzz, WRONG)[0] == {"untouched"}
