"""The three usual tests. Each compares with the op's truth in float64, in every dtype and option."""

import contextlib
import itertools
import time
from collections.abc import Callable

import hypothesis
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import kernfuzz as kf
from kernfuzz.backends import interpreters
from kernfuzz.declare.options import Skip
from kernfuzz.declare.sizes import position_of, shape_of
from kernfuzz_oracles import Discard, numpy_dtype

from .planting import KEPT, Kernel, size_of
from .results import Trial

ALIGNED, ALIGNED_SEEDS, TOLERANCE = 128, 5, 1e-2
BOUND = 100.0  # on Hypothesis's floats: unbounded, they overflow in correct kernels at once
# A device's allocator rounds up, so a stray access lands in zeros and not in this process's heap.
SLACK = 256


class _Stop(BaseException):
    """Not an Exception, which Hypothesis would take for a failure."""


def _tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    kind = getattr(torch, dtype) if array.dtype.kind == "f" else torch.int64
    return (
        torch.zeros(array.size + SLACK, dtype=kind)[: array.size].view(array.shape).copy_(torch.tensor(array))
    )


def _results(target, dtype: str, inputs: dict) -> list[torch.Tensor]:
    """The kernel's output, and its gradient if it has one."""
    given = {name: _tensor(v, dtype) if isinstance(v, np.ndarray) else v for name, v in inputs.items()}
    if target.backend != "torch":
        for name, value in given.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                given[name] = value.float().numpy().astype(numpy_dtype(dtype))
            elif isinstance(value, torch.Tensor):
                given[name] = value.numpy()
        with interpreters.Watch("cpu", stress=False):
            result = np.array(target(**given))
        return [torch.tensor(result.astype(np.float32)).to(getattr(torch, dtype))]
    buffers = {name: _tensor(0 * inputs[out.like], dtype) for name, out in target.buffers.items()}
    leaves = [given[name].requires_grad_() for name in target.grads]
    result = target(**given, **buffers)
    result = buffers["out"] if buffers else result
    return [result, *(torch.autograd.grad(result, leaves, _upstream(result.shape, dtype)) if leaves else ())]


def _upstream(shape, dtype: str) -> torch.Tensor:
    return _tensor(np.random.default_rng(0).normal(size=shape), dtype)


def _truths(target, dtype: str, inputs: dict) -> list[np.ndarray]:
    given = {
        name: _tensor(v, dtype).double().numpy() if isinstance(v, np.ndarray) and v.dtype.kind == "f" else v
        for name, v in inputs.items()
    }
    truth = target.op(**given).copy()  # torch refuses negative strides
    if not target.grads:
        return [truth]
    return [
        truth,
        *target.op.declared_vjp(given, grad_out=_upstream(truth.shape, dtype).double().numpy()).values(),
    ]


def _allclose(got: torch.Tensor, truth: torch.Tensor) -> None:
    assert torch.allclose(got, truth, TOLERANCE, TOLERANCE)


class _Judge:
    """Runs a trial's cases. A failure counts against a faulty kernel only if its correct twin passes."""

    def __init__(self, kernel: Kernel, trial: Trial, seconds: float) -> None:
        self.kernel, self.trial, self._seconds = kernel, trial, seconds
        self._start = time.process_time()

    def _fails(self, kernel: Kernel, dtype: str, inputs: dict, truths: list, compare: Callable) -> bool:
        """No planted fault raises, so any other exception is the benchmark's own and must not count."""
        try:
            for got, truth in zip(_results(kernel.target, dtype, inputs), truths, strict=True):
                compare(got, torch.tensor(truth).to(got.dtype))
        except AssertionError:
            return True
        return False

    def fails(self, dims: dict, dtype: str, inputs: dict, compare: Callable) -> bool:
        trial, twin = self.trial, self.kernel.twin
        if trial.seconds > self._seconds:
            raise _Stop
        failed = False
        with contextlib.suppress(Discard, Skip), np.errstate(all="ignore"):
            truths = _truths(self.kernel.target, dtype, inputs)
            trial.cases += 1
            failed = self._fails(self.kernel, dtype, inputs, truths, compare)
            if failed and twin:
                before = time.process_time()
                failed = not self._fails(twin, dtype, inputs, truths, compare)
                self._start += time.process_time() - before
        trial.seconds = round(time.process_time() - self._start, 3)
        if failed:
            trial.sizes = [min([size_of(dims), *trial.sizes])]
            if trial.found_at is None:
                trial.found_at, trial.found_seconds = trial.cases, trial.seconds
        return failed


def _dims(target, choose: Callable[[int], int]) -> dict[str, int]:
    """Uniform sizes, taken in a random order, each within what the others leave of `max_elements`."""
    dims, names = {name: dim.lo for name, dim in target.dims.items()}, list(target.dims)
    while names:
        name = names.pop(choose(len(names)))
        room = (target.max_elements or 2**62) // size_of(dims | {name: 1})
        dims[name] = target.dims[name].sizes[choose(position_of(target.dims[name], room) + 1)]
    return dims


def _inputs(target, dims: dict, choose: Callable, floats: Callable, integers: Callable) -> dict:
    inputs = {}
    for name, spec in target.inputs.items():
        if isinstance(spec, kf.Choice):
            inputs[name] = spec.values[choose(len(spec.values))]
        elif isinstance(spec, kf.Dim):
            inputs[name] = dims[spec.name]
        elif isinstance(spec, kf.Tensor):
            inputs[name] = floats(shape_of(spec.shape, dims))
        elif isinstance(spec, kf.Offsets):
            segments, total = shape_of([spec.segments, spec.total], dims)
            inputs[name] = np.r_[0, np.sort(integers((segments - 1,), total + 1)), total]
        else:
            below = dims[spec.below.name]
            drawn = integers(shape_of(spec.shape, dims), below + (spec.sentinel is not None))
            inputs[name] = np.where(drawn == below, spec.sentinel or 0, drawn)
    return inputs


def _normal_inputs(target, dims: dict, random: np.random.Generator) -> dict:
    return _inputs(
        target, dims, random.integers, random.standard_normal, lambda shape, n: random.integers(n, size=shape)
    )


def _aligned(judge: _Judge, seed: int, shrink: bool) -> None:
    target, random = judge.kernel.target, np.random.default_rng(seed)
    dims = {name: dim.sizes[position_of(dim, ALIGNED)] for name, dim in target.dims.items()}
    while size_of(dims) > (target.max_elements or 2**62):
        dims[max(dims, key=dims.get)] //= 2
    choices = {name: spec.values for name, spec in target.inputs.items() if isinstance(spec, kf.Choice)}
    for _, dtype, *values in itertools.product(range(ALIGNED_SEEDS), target.dtypes, *choices.values()):
        inputs = _normal_inputs(target, dims, random) | dict(zip(choices, values, strict=True))
        if judge.fails(dims, dtype, inputs, _allclose):
            return


def _random_shapes(judge: _Judge, seed: int, shrink: bool) -> None:
    target, random = judge.kernel.target, np.random.default_rng(seed)
    for dtype in itertools.cycle(target.dtypes):
        dims = _dims(target, random.integers)
        if judge.fails(dims, dtype, _normal_inputs(target, dims, random), torch.testing.assert_close):
            return


def _hypothesis(judge: _Judge, seed: int, shrink: bool) -> None:
    target = judge.kernel.target

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=10**6,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.data())
    def test(data) -> None:
        def choose(count: int) -> int:
            return data.draw(st.integers(0, count - 1))

        dtype, dims = target.dtypes[choose(len(target.dtypes))], _dims(target, choose)
        inputs = _inputs(
            target,
            dims,
            choose,
            lambda shape: data.draw(arrays(np.float32, shape, elements=st.floats(-BOUND, BOUND, width=32))),
            lambda shape, count: data.draw(arrays(np.int64, shape, elements=st.integers(0, count - 1))),
        )
        if judge.fails(dims, dtype, inputs, torch.testing.assert_close):
            raise AssertionError if shrink else _Stop

    with contextlib.suppress(AssertionError, hypothesis.errors.Flaky):
        test()


TESTS = {"aligned": _aligned, "random shapes": _random_shapes, "Hypothesis": _hypothesis}


def run(test: str, kernel: Kernel, seed: int, seconds: float, shrink: bool) -> Trial:
    """Until the first failure or the end of the time. With `shrink`, Hypothesis spends the rest on that."""
    KEPT.clear()
    trial = Trial(test=test, kernel=kernel.target.name, seed=seed)
    with contextlib.suppress(_Stop):
        TESTS[test](_Judge(kernel, trial, seconds), seed, shrink)
    if test == "Hypothesis" and not shrink:
        trial.sizes = []
    return trial
