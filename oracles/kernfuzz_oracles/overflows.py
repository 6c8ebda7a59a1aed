"""The elements of a result at which some way to compute it leaves a format's range."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import attrs
import numpy as np

from .budget import Results
from .formats import FLOAT32, format_of, is_float
from .graph import patterns
from .graph.ball import Ball, finite_part, finite_peak, is_wild, peak
from .graph.node import Node, ancestors
from .graph.rules import HEADROOM
from .readings.bound import ball_from, bounds, varied
from .readings.gradients import reads_output
from .readings.influence import reached, rewritten

# An input's elements are traced in this many bands of size, each this wide, down from the largest.
BANDS, BAND = 4, 2.0**8


def _is_scaled_root(node: Node) -> bool:
    """Such as Adam's √v / √c + ε, which a kernel may take as √(v / c) + ε."""
    scaled = False
    while (node := patterns.unmoved(node)).op in ("add", "multiply", "divide"):
        if len(varying := [arg for arg in node.args if arg.value.ndim]) != 1:
            return False
        node, scaled = varying[0], scaled or node.op != "add"
    return scaled and node.op == "sqrt"


@attrs.define(eq=False, slots=False)
class Overflows:
    """A mask by result may leave out those results that it does not touch."""

    # The outputs of a case or its gradients, and the outputs.
    results: Results
    forward: Results
    # The inputs that the fuzzer drew. The user's own, such as a mask of the least float, excuse nothing.
    drawn: Collection[Node]
    # The dtype that an output is stored in, by its name.
    dtype_of: Callable[[str], str] | None

    def _reached(self, tainted: dict[Node, Any], *, chunked: bool = False) -> dict[Node, Any]:
        tainted = {node: mask for node, mask in tainted.items() if np.any(mask)}
        return reached(self.results.nodes, self.results.kept, tainted, chunked=chunked) if tainted else {}

    @functools.cached_property
    def _inputs(self) -> list[Node]:
        return [node for node in self.results.nodes if node.op == "input"]

    @functools.cached_property
    def vast_scores(self) -> dict[Node, Any]:
        """Where the exponential of a few roundings of a score is beyond the range of `compute`."""
        rules = self.results.rules
        vast = math.log(rules.compute.largest) / (HEADROOM * rules.unit)
        tops = patterns.top_scores(self.forward.nodes)
        return self._reached({node: abs(finite_part(node.value)) > vast for node in tops})

    @functools.cached_property
    def spelled_sigmoids(self) -> dict[Node, Any]:
        """Where autograd, on the truth's own steps, multiplies an exponential that has overflowed by zero."""
        nodes, rules = self.forward.nodes, self.results.rules
        sigmoids = (node for node in nodes if node.op == "logistic" and not node.params[1])
        divisors = {node.args[1] for node in sigmoids if rules.kinks and node.args[1].active}
        balls = bounds(ancestors(divisors), divisors, rules)
        return self._reached({node: is_wild(balls[node]) for node in divisors})

    @functools.cached_property
    def _overflowing(self) -> dict[Node, Any]:
        largest = self.results.rules.limit / HEADROOM
        steps = [node for node in self.results.nodes if node.op in ("multiply", "matmul", "sum", "exp")]
        beyond = ((node, abs(finite_part(node.value)) > largest) for node in steps)
        return {node: mask for node, mask in beyond if np.any(mask)}

    @functools.cached_property
    def _overflows(self) -> dict[Node, Any]:
        return self._reached(self._overflowing)

    def extreme(self, node: Node) -> Any:
        return self._extreme.get(node, np.False_) | self._after_overflow(node)

    def _after_overflow(self, node: Node) -> Any:
        """Where the truth's own steps overflow, and the bound does not know that to be harmless."""
        bound = self.results.radii[node]
        return np.False_ if bound is None else np.isinf(bound) & self._overflows.get(node, np.False_)

    @functools.cached_property
    def _extreme(self) -> dict[Node, Any]:
        """Where a sum of products, of one element from each input that matters there, could overflow."""
        rules, upstream = self.results.rules, [node for node in self._inputs if node.is_gradient]
        # A fused backward pass may sum products of the gradient and the raw inputs before it normalises.
        fused = bool(upstream) and reads_output(self.results.nodes)
        inputs = [
            node for node in self._inputs if fused or node in self.drawn or (self.drawn and node.is_gradient)
        ]
        longest = max([HEADROOM, *(length for node in inputs for length in node.value.shape)])
        room = math.log(rules.limit / longest)
        # It may also multiply before it divides, as in grad · eˣ / (eˣ + 1), and so gets half the range.
        # The gradient of a small inverse is written so too, by cofactors over the determinant's square.
        divides = fused or any(node.op == "solve" for node in self.forward.nodes)
        half = math.sqrt(rules.limit)
        found = self._reached({node: abs(node.value) > half for node in upstream if divides})
        if sum(math.log(max(finite_peak(node.value), 1.0)) for node in inputs) <= room:
            return found
        sizes = [self._largest_reaching(node) for node in inputs]
        return {
            target: (sum(np.log(size[target]) for size in sizes) > room)
            | found.get(target, False)
            | self._masked(target)
            for target in self.results.kept
        }

    def _masked(self, target: Node) -> Any:
        """Zeros, in a case where the truth's products overflow. A kernel may get them by multiplying such a
        product by zero, also on the way to a sum whose terms are all masked."""
        return (target.value == 0) & bool(self._overflowing)

    def _largest_reaching(self, source: Node) -> dict[Node, Any]:
        """For each element of each result, a bound on the elements of this input that it depends on."""
        sizes = abs(finite_part(source.value))
        bands: list[tuple[float, dict[Node, Any]]] = []
        while len(bands) < BANDS and (top := peak(sizes)) > BAND:
            bands.append((top, self._reached({source: sizes > top / BAND}, chunked=True)))
            sizes = np.where(sizes > top / BAND, 0.0, sizes)
        rest = np.float64(max(peak(sizes), 1.0))
        return {
            target: functools.reduce(np.maximum, (top * spoilt[target] for top, spoilt in bands), rest)
            for target in self.results.kept
        }

    @functools.cached_property
    def narrow_gradients(self) -> dict[Node, Any]:
        """Autograd keeps every gradient on the way in the case's dtype, and float16's range is short."""
        rules = self.results.rules
        if not rules.kinks or rules.saved_largest >= rules.limit:
            return {}
        narrow = varied(rules, gradient_limit=rules.saved_largest)
        radii = {
            node: ball_from(narrow, None, node, *(Ball(arg.value) for arg in node.args)).radius
            for node in self.results.nodes
            if node.is_gradient or node.op == "adjust"
        }
        lost = {node: np.isinf(radius) for node, radius in radii.items() if radius is not None}
        if rules.compute.largest < rules.limit:
            # That includes a broadcast operand's before it is summed, and the slope of a function.
            forward, nodes = set(self.forward.nodes), self.results.nodes
            slopes = [node for node in nodes if node.op == "function"]
            for terms in slopes + [node.args[0] for node in nodes if node.op == "sum"]:
                if terms not in forward:
                    lost[terms] = lost.get(terms, False) | (abs(terms.value) > rules.compute.largest / 2)
        return self._reached(lost, chunked=True)

    @functools.cached_property
    def narrow_operands(self) -> dict[Node, Any]:
        """Matrix units take their operands in the case's dtype, so one that was computed must fit it."""
        rules = self.results.rules
        if rules.saved_largest >= rules.limit:
            return {}
        operands = [arg for node in self.results.nodes if node.op == "matmul" for arg in node.args]
        largest = rules.saved_largest / HEADROOM
        computed = [arg for arg in operands if patterns.core(arg).args]
        return self._reached({arg: abs(arg.value) > largest for arg in computed}, chunked=True)

    @functools.cached_property
    def past_float16(self) -> dict[Node, Any]:
        """What depends on a step that float16 cannot hold. It excuses nothing, but explains a finding."""
        largest = format_of("float16").largest
        floats = (node for node in self.forward.nodes if node.args and node.value.dtype.kind == "f")
        return self._reached({node: abs(finite_part(node.value)) > largest for node in floats})

    def from_stored(self, name: str) -> Any:
        """A kernel may compute one result from another as it is stored, as a norm from its residual sum."""
        tainted: dict[Node, Any] = {}
        for other, node in self.forward.targets.items():
            if not (self.dtype_of and is_float(dtype := self.dtype_of(other))):
                continue
            if (stored := format_of(dtype)).exponent_bits >= FLOAT32.exponent_bits:
                continue
            beyond = abs(finite_part(node.value)) > stored.largest
            if (other != name or self.results.rules.kinks) and beyond.any():
                source = patterns.unmoved(node)
                mask = tainted.setdefault(source, np.zeros(source.value.shape, bool))
                mask.reshape(-1)[
                    node.params[0].positions[beyond] if source is not node else beyond.ravel()
                ] = True
        return self._reached(tainted).get(self.results.targets[name], np.False_)

    @functools.cached_property
    def vanished(self) -> list[dict[Node, Any]]:
        """The results if divisors beyond compute's range are infinite: with borderline ones, and without."""
        rules = self.results.rules

        def beyond(margin: float, node: Node, value: Any, arrays: list[Any]) -> Any:
            if node in ends and finite_peak(arrays[1]) > ends[node] * margin:
                return np.where(abs(arrays[1]) > ends[node] * margin, arrays[0] * 0.0, value)
            return value

        ends: dict[Node, float] = {}
        for node in (node for node in self.results.nodes if node.op in ("divide", "logistic")):
            if rules.compute.largest < rules.limit:
                ends[node] = rules.compute.largest
            elif _is_scaled_root(node.args[1]):
                ends[node] = math.sqrt(rules.limit)
        margins = [1 + side * HEADROOM * rules.unit for side in (-1, 1)]
        if all(finite_peak(node.args[1].value) <= end * margins[0] for node, end in ends.items()):
            return []
        nodes, kept = self.results.nodes, self.results.kept
        return [rewritten(nodes, kept, functools.partial(beyond, margin)) for margin in margins]
