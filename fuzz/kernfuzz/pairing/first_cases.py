"""The examples that were given to `kf.pair`, as the first cases of its target."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernfuzz.declare.inputs import AnyInput, ArrayInput, Choice
from kernfuzz.declare.options import Example
from kernfuzz.declare.sizes import Dim
from kernfuzz.generate.profile import DEFAULT_ELEMENTS
from kernfuzz.pairing.dims import Dims
from kernfuzz.pairing.example import Examples
from kernfuzz.pairing.probe import offsets_name, sizes_in
from kernfuzz.pairing.values import not_finite


def _is_small(values: Mapping[str, Any]) -> bool:
    return all(math.prod(getattr(value, "shape", ())) <= DEFAULT_ELEMENTS // 8 for value in values.values())


def own_sizes(dims: Dims, examples: Examples, inputs: Mapping[str, AnyInput]) -> list[Example]:
    """Each example's sizes and options as a first case, unless it is larger than a case may be."""
    return [
        Example(
            dims=dims.of(sizes_in(values)),
            inputs={n: values[n] for n, s in inputs.items() if isinstance(s, Choice) and len(s.values) > 1},
        )
        for values in filter(_is_small, examples.values)
    ]


def own_values(dims: Dims, examples: Examples, inputs: Mapping[str, AnyInput]) -> list[Example]:
    """No drawn value is NaN or infinite, so an example that holds such values runs as it is.

    Its other inputs belong with them, as lengths do with a padding of NaN.
    """
    given = [name for name, spec in inputs.items() if isinstance(spec, ArrayInput | Choice)]
    own = []
    for values in filter(not_finite, filter(_is_small, examples.values)):
        offsets = {offsets_name(name): np.cumsum([0, *values[name]]) for name in dims.search.probe.sums}
        arrays = {name: (values | offsets)[name] for name in given}
        own.append(Example(dims=dims.of(sizes_in(values)), inputs=arrays))
    return own


def fits(example: Example, replaced: Any) -> bool:
    """The example's sizes may be the very ones that `dims=` rules out."""
    rules = replaced.items() if isinstance(replaced, Mapping) else ()
    sizes = ((example.dims.get(name), dim.sizes if isinstance(dim, Dim) else [dim]) for name, dim in rules)
    return all(size in allowed for size, allowed in sizes)
