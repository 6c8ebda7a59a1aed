"""A sweep: a grid × seeds of ordinary inputs, over named paths, with criteria between them."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from kernfuzz.data.verdict import Pairing
from kernfuzz.declare.arguments import Function, mapping_of, one_of, several, whole_number
from kernfuzz.declare.criteria import BASELINE, KERNEL, TRUTH, Criterion, Finite, RelMax
from kernfuzz.declare.inputs import Choice, Tensor, dtype_name
from kernfuzz_oracles import FLOAT_DTYPES, DeclarationError, is_float

if TYPE_CHECKING:
    from kernfuzz.declare.target import Target

Grid = dict[str, tuple[Any, ...]]
DEFAULT_NAME, DEFAULT_SEEDS = "default", 10


def _grid(grid: Mapping[str, Any] | None) -> Grid:
    axes = mapping_of(grid, object, "the grid of a Sweep", '{"rows": [1, 8]}')
    for name in (name for name, values in axes.items() if values is not None and not several(values)):
        raise DeclarationError(f"the grid has no value for {name!r}")
    return {name: several(values) or (None,) for name, values in axes.items()}


def _paths(paths: Mapping[str, Any] | None) -> dict[str, tuple[Callable[..., Any], str | None]]:
    given = mapping_of(paths, object, "the paths of a Sweep", '{"eager": eager_softmax}')
    checked = {}
    for name, path in given.items():
        function, dtype = path if isinstance(path, tuple) and len(path) == 2 else (path, None)
        if not isinstance(name, str) or name in (KERNEL, TRUTH, BASELINE):
            raise DeclarationError(f"a path cannot be named {name!r}")
        if not callable(function):
            raise DeclarationError(f"the path {name!r} must be a target or a function, or (either, a dtype)")
        checked[name] = function, dtype and one_of(dtype_name(dtype), FLOAT_DTYPES, "float dtype")
    return checked


def _scales(scales: float | Sequence[float]) -> tuple[float, ...]:
    values = several(scales)
    if not values or not all(isinstance(scale, numbers.Real) and math.isfinite(scale) for scale in values):
        raise DeclarationError(f"scales must be finite numbers, not {scales!r}")
    return tuple(dict.fromkeys(map(float, values)))


def _dtypes(dtypes: Sequence[Any] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(dtype_name, several(dtypes))))


@attrs.frozen(eq=False)
class Sweep:
    """A grid of ordinary cases with criteria, for a target's `sweeps=`. It has the same inputs in every run.

    paths: by name, another target of the op, in any backend, or a function that takes the kernel's arguments.
        `(path, "float32")` runs it in that dtype, on inputs that were not rounded to the configuration's.
    grid: values of dims and of `Choice` inputs. Other dims take one size, up to 128, and other choices their
        first value. Points whose sizes do not fit together are left out.
    seeds: how many for each point.
    dtypes: each configuration runs in each. By default the target's.
    scales: each multiplies the `scaled` inputs in turn, within their declared range and their dtype's. The
        largest output at each is printed.
    scaled: by default, every float `Tensor` without `values=` or `scale=`.
    criteria: `RelMax`, `ErrorRatio` and `Finite`. In a dtype with no required one, the checks of a run apply.
    cpu_grid, cpu_seeds: what replaces those axes, and `seeds`, when the device is a CPU.
    """

    name: str = DEFAULT_NAME
    paths: dict[str, Any] = attrs.field(default=None, kw_only=True, converter=_paths)
    grid: Grid = attrs.field(default=None, kw_only=True, converter=_grid)
    seeds: int = attrs.field(default=DEFAULT_SEEDS, kw_only=True)
    dtypes: tuple[str, ...] = attrs.field(default=None, kw_only=True, converter=_dtypes)
    scales: tuple[float, ...] = attrs.field(default=1.0, kw_only=True, converter=_scales)
    scaled: tuple[str, ...] = attrs.field(default=None, kw_only=True, converter=several)
    criteria: tuple[Criterion, ...] = attrs.field(default=None, kw_only=True, converter=several)
    cpu_grid: Grid = attrs.field(default=None, kw_only=True, converter=_grid)
    cpu_seeds: int | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise DeclarationError(f"the first argument of Sweep is its name, not {self.name!r}")
        whole_number(self.seeds, "seeds", 1)
        if self.cpu_seeds is not None:
            whole_number(self.cpu_seeds, "cpu_seeds", 1)
        for criterion in self.criteria:
            if not isinstance(criterion, Criterion):
                raise DeclarationError(
                    f"criteria are kf.RelMax, kf.ErrorRatio or kf.Finite, not {criterion!r}"
                )
            for path in criterion.paths:
                one_of(path, [KERNEL, TRUTH, BASELINE, *self.paths], "path")
            if len(set(criterion.paths)) < len(criterion.paths):
                raise DeclarationError(f"{criterion.key} compares a path with itself")


@attrs.frozen
class Route:
    """How a path is called: `function`, on the arguments of `target`, in its own dtype if it has one."""

    target: "Target"
    function: Function
    dtype: str | None = None


def routes_of(target: "Target", sweep: Sweep) -> dict[str, Route]:
    """Every path but the truth, the kernel first."""
    routes = {KERNEL: Route(target, target.kernel)}
    if target.baseline:
        routes[BASELINE] = Route(target, target.baseline)
    for name, (path, dtype) in sweep.paths.items():
        if isinstance(path, type(target)):
            routes[name] = Route(path, path.kernel, dtype)
        else:
            routes[name] = Route(target, Function.of(path, f"the path {name!r}"), dtype)
    return routes


def criteria_of(target: "Target", sweep: Sweep, dtype: str) -> list[Criterion]:
    """Those that can hold or fail in this dtype, with one Finite for each path."""
    criteria: list[Criterion] = []
    for criterion in (each for each in sweep.criteria if each.dtype in (None, dtype)):
        if isinstance(criterion, Finite) and criterion.path is None:
            criteria += [attrs.evolve(criterion, path=path) for path in routes_of(target, sweep)]
        elif not isinstance(criterion, RelMax) or criterion.below is not None:
            criteria.append(criterion)
    return list(dict.fromkeys(criteria))


def pairings_of(target: "Target", sweep: Sweep, dtype: str) -> list[Pairing]:
    """The errors to report: those that criteria name, or else each path's against the truth."""
    named = [pairing for each in sweep.criteria if each.dtype in (None, dtype) for pairing in each.pairings]
    return list(dict.fromkeys(named)) or [(path, TRUTH) for path in routes_of(target, sweep)]


def _float_tensors(target: "Target") -> dict[str, Tensor]:
    inputs = target.inputs.items()
    return {
        name: spec for name, spec in inputs if isinstance(spec, Tensor) and is_float(spec.dtype or "float32")
    }


def scaled_inputs(target: "Target", sweep: Sweep) -> list[str]:
    free = [name for name, spec in _float_tensors(target).items() if spec.scale is None and not spec.values]
    return list(sweep.scaled) or free


def validate_sweeps(target: "Target", offered: Sequence[str]) -> None:
    """`offered` are the arguments that the target's kernel may take."""
    names = set()
    for sweep in target.sweeps:
        if not isinstance(sweep, Sweep):
            raise DeclarationError(f"sweeps must be kf.Sweep objects, not {sweep!r}")
        if sweep.name in names:
            raise DeclarationError(f"two sweeps of {target.name!r} are named {sweep.name!r}")
        names.add(sweep.name)
        routes = routes_of(target, sweep)
        for name, route in routes.items():
            if route.target.op is not target.op:
                raise DeclarationError(
                    f"the path {name!r} computes {route.target.op.name}, not {target.op.name}"
                )
            if route.target is target:
                route.function.needs_only(offered, f"the path {name!r}")
        for dtype in (*sweep.dtypes, *(criterion.dtype for criterion in sweep.criteria if criterion.dtype)):
            one_of(dtype, target.dtypes, f"dtype in the sweep {sweep.name!r}:")
        if any(BASELINE in criterion.paths for criterion in sweep.criteria) and BASELINE not in routes:
            raise DeclarationError(f"the sweep {sweep.name!r} needs baseline=, or the name of another path")
        for name in sweep.scaled:
            one_of(name, _float_tensors(target), "float Tensor in scaled:")
        choices = [name for name, spec in target.inputs.items() if isinstance(spec, Choice)]
        for axis in (*sweep.grid, *sweep.cpu_grid):
            one_of(str(axis).partition(".")[0], [*target.dims, *choices], "dim or Choice in a grid:")
