"""Lowering one target, inside a worker."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import attrs

from kernfuzz.backends import DEVICE_TYPES
from kernfuzz.backends.offline.result import PLATFORMS, TPU, Lowered
from kernfuzz.checks.call import KernelRaised, Malformed
from kernfuzz.checks.runner import Runner
from kernfuzz.checks.support import require_support
from kernfuzz.checks.truth import Expectation
from kernfuzz.data.recipe import Case
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.options import Skip, skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, describe
from kernfuzz.generate.draw import ordinary_sizes, plain_recipe
from kernfuzz.generate.profile import Profile
from kernfuzz_oracles import Discard

# Lowering needs any one case, and a truth or a derived input may discard some.
SEEDS = 20


def default_platform(backend: str) -> str:
    return TPU if backend == "jax" else "sm_90"


def _sizes(profile: Profile, given: dict[str, int]) -> dict[str, int]:
    """The given sizes; the others from the first example that fits them, or else ordinary ones."""
    space = profile.space
    examples = [pinned.calls[-1].case for pinned in profile.examples]
    for name, size in given.items():
        if size not in space.dims[name].sizes and all(case.recipe.dims[name] != size for case in examples):
            raise HarnessError(f"{name} = {size} is outside {space.dims[name]}")
    for dims in (*(case.recipe.dims for case in examples if not case.raises), ordinary_sizes(space, given)):
        if dims is not None and space.possible(dims | given):
            return dims | given
    raise HarnessError(f"no case of it has the sizes {given}")


def _without_its_device(target: Target) -> Target:
    kept = [
        need
        for need in target.requires
        if (need not in DEVICE_TYPES if isinstance(need, str) else not need.takes("device"))
    ]
    return attrs.evolve(target, requires=tuple(kept))


def _cases(profile: Profile, sizes: dict[str, int], dtype: str, choice: dict[str, Any]) -> Iterator[Case]:
    for seed in range(SEEDS):
        recipe = plain_recipe(profile.space, dtype, sizes, seed)
        yield Case(attrs.evolve(recipe, options=recipe.options | choice), pinned=True)


def _call(runner: Runner, target: Target, case: Case) -> None:
    backend = runner.backend_of(target)
    require_support(target, case.recipe, backend)
    if target.grads:  # only the truth knows the shapes of the upstream gradients
        expectation = runner.expectation_of(target, case)
    else:
        expectation = Expectation(target, case.recipe.dtype, runner.inputs_of(target, case), "dict", {})
    with backend.running(case.recipe.dtype, False):
        runner.placed(expectation, case).run(target.kernel)


def _lower(
    runner: Runner,
    profile: Profile,
    platform: str,
    dims: dict[str, int],
    choice: dict[str, Any],
    lowered: Lowered,
) -> None:
    target = _without_its_device(runner.targets[profile.name])
    for name in target.lowers.keys() - set(PLATFORMS):
        raise HarnessError(f"lowers= has an {unknown('platform', name, PLATFORMS)}")
    lowered.expected = target.lowers.get(platform, True)
    kernels, backend, module = (
        ("Pallas", "jax", "mosaic") if platform == TPU else ("Triton or CUDA", "torch", "gpu")
    )
    if target.backend != backend:
        skip(f"it is a {target.backend} target, and {kernels} kernels are sought in {backend} ones")
    if lowered.dtype not in target.dtypes:
        skip(f"{lowered.dtype} is not among its dtypes")
    sizes = _sizes(profile, dims)
    lowered.dims = profile.space.active(sizes)
    runner.backend_of(target)
    with importlib.import_module(f"kernfuzz.backends.offline.{module}").intercepting(lowered, platform):
        for case in _cases(profile, sizes, lowered.dtype, choice):
            try:
                _call(runner, target, case)
                break
            except Discard:
                continue
        else:
            raise HarnessError("every case at these sizes is discarded: choose others with --dims")
    if not lowered.listings:
        skip(f"it launches no {kernels} kernel")


def _attempt(
    runner: Runner,
    profile: Profile,
    platform: str,
    dims: dict[str, int],
    dtype: str | None,
    choice: dict[str, Any],
) -> Lowered:
    lowered = Lowered(dtype=dtype or profile.space.dtypes[0])
    try:
        _lower(runner, profile, platform, dims, choice, lowered)
    except Skip as reason:
        lowered.skipped = str(reason)
    except KernelRaised as raised:
        lowered.problem = f"on the host, its adapter raised {describe(raised.error)}"
    except (HarnessError, Malformed) as error:
        lowered.problem = str(error)
    return lowered


def _is_ruled_out(
    runner: Runner, profile: Profile, sizes: dict[str, int], dtype: str, choice: dict[str, Any]
) -> bool:
    """By `kf.assume` in the truth, which lowering otherwise need not run."""
    for case in _cases(profile, _sizes(profile, sizes), dtype, choice):
        with contextlib.suppress(Discard):
            runner.expectation_of(runner.targets[profile.name], case)
            return False
    return True


def lower_target(
    runner: Runner, profile: Profile, platform: str, dims: dict[str, int], dtype: str | None
) -> Lowered:
    """Counted with the first value of each choice. Each other value must lower too, taken one at a time."""
    lowered, untried = _attempt(runner, profile, platform, dims, dtype, {}), []
    others = [(name, value) for name, values in profile.space.choices.items() for value in values[1:]]
    for name, value in others:
        if lowered.rejection or lowered.problem:
            break
        other, chosen = _attempt(runner, profile, platform, dims, dtype, {name: value}), f"{name}={value!r}"
        if other.skipped:
            untried += [f"{chosen}: {other.skipped}"] if other.skipped != lowered.skipped else []
        elif other.lowers:
            lowered = other if lowered.skipped else lowered
        elif _is_ruled_out(runner, profile, dims, other.dtype, {name: value}):
            untried.append(f"{chosen}: it is discarded beside the first values of the other choices")
        else:
            lowered = other
            lowered.rejection = other.rejection and f"with {chosen}: {other.rejection}"
            lowered.problem = other.problem and f"with {chosen}: {other.problem}"
    lowered.untried = untried
    return lowered
