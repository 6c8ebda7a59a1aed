"""What the allowances need to know of a graph: which elements each touches, and by how much."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import attrs
import numpy as np

from .budget import Budget, Results
from .formats import FLOAT32, format_of, is_float
from .graph import patterns
from .graph.ball import Ball, finite_part, finite_peak, peak, widen
from .graph.node import PRIMITIVES, Node, ancestors
from .graph.rules import HEADROOM, ORDINARY_EXPONENT, Rules, rules_for
from .readings.bound import Extra, ball_from, varied
from .readings.gates import rounded_apart, summed_first
from .readings.gradients import reads_output
from .readings.influence import reached, rewritten
from .readings.interpolation import interpolating
from .readings.merging import merged_blocks
from .readings.recurrences import cancelling
from .readings.regrouping import has_short_range, regrouping
from .readings.repeats import piling_up
from .readings.reruns import GAIN
from .readings.rotations import turned_apart
from .readings.scores import from_states

# An input's elements are traced in this many bands of size, each this wide, down from the largest.
BANDS, BAND = 4, 2.0**8

# A bound of more roundings than this, of a result's largest element, has piled up.
PILED_ROUNDINGS = 2**12


def _is_choice(node: Node) -> bool:
    return PRIMITIVES[node.op].jumps and node.op != "correction" and node.value.dtype.kind == "f"


def _choosing_alike(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
    """The reruns give a choice the gain of a rounding. The bound has the worst case already."""
    if rules.typical and ball.radius is not None and _is_choice(node):
        return widen(ball, ball.radius * (GAIN - 1))
    return ball


def _without_choices(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
    return Ball(ball.value, least=ball.least) if _is_choice(node) else ball


@attrs.define(eq=False, slots=False)
class Excuses:
    """For the outputs of a case, or its gradients. Each answer is worked out once, for all of them."""

    results: Results
    outputs: dict[str, Node]
    # The inputs that the fuzzer drew. The user's own, such as a mask of the least float, excuse nothing.
    drawn: Collection[Node]
    # The dtype that an output is stored in, by its name.
    dtype_of: Callable[[str], str] | None

    def questions(self, name: str) -> dict[str, Callable[[], Any]]:
        node = self.results.targets[name]

        def budget(results: Results | None) -> Budget | None:
            return None if results is None else Budget(results, node)

        return {
            "regrouped": lambda: budget(self._regrouped),
            "interpolated": lambda: budget(self._interpolated),
            "kinks": lambda: Budget(self._exactly, node).confirmed,
            "choices": lambda: self._with_any_choice(node),
            "repeated": lambda: self._if_repeated(Budget(self.results, node)),
            "cancelled": lambda: budget(self._cancelled),
            "gate": lambda: budget(self._rounded_gates),
            "summed": lambda: budget(self._summed_gates),
            "states": lambda: budget(self._from_states),
            "turned": lambda: budget(self._turned),
            "constant": lambda: budget(self._exact_variance),
            "merged": lambda: budget(self._merged),
            "rescored": lambda: budget(self._rescored),
            "vast scores": lambda: self._vast_scores.get(node, np.False_),
            "extreme": lambda: self._extreme.get(node, np.False_) | self._after_overflow(node),
            "narrow gradient": lambda: self._narrow_gradients.get(node, np.False_),
            "narrow operand": lambda: self._narrow_operands.get(node, np.False_),
            "past float16": lambda: self._past_float16.get(node, np.False_),
            "stored": lambda: self._from_stored(name),
            "vanished": lambda: [values[node] for values in self._vanished],
        }

    def _with(self, extra: Extra | None) -> Results | None:
        return extra and Results(self.results.targets, self.results.rules, extra)

    def _reached(self, tainted: dict[Node, Any], *, chunked: bool = False) -> dict[Node, Any]:
        tainted = {node: mask for node, mask in tainted.items() if np.any(mask)}
        return reached(self.results.nodes, self.results.kept, tainted, chunked=chunked) if tainted else {}

    @functools.cached_property
    def _forward(self) -> list[Node]:
        """The truth's own steps, without those of its gradients."""
        return ancestors(self.outputs.values())

    @functools.cached_property
    def _inputs(self) -> list[Node]:
        return [node for node in self.results.nodes if node.op == "input"]

    @functools.cached_property
    def _regrouped(self) -> Results | None:
        rules, exponents = self.results.rules, (np.frexp(node.value)[1] for node in self._inputs)
        if not (has_short_range(rules) or any((abs(each) > ORDINARY_EXPONENT).any() for each in exponents)):
            return None
        return self._with(regrouping(self.results.nodes, rules))

    @functools.cached_property
    def _interpolated(self) -> Results | None:
        return self._with(interpolating(self.results.nodes))

    @functools.cached_property
    def _cancelled(self) -> Results | None:
        return self._with(cancelling(self.results.nodes))

    @functools.cached_property
    def _rounded_gates(self) -> Results | None:
        return self._with(rounded_apart(self.results.nodes, self.results.rules))

    @functools.cached_property
    def _summed_gates(self) -> Results | None:
        return self._with(summed_first(self._forward, self.results.rules))

    @functools.cached_property
    def _from_states(self) -> Results | None:
        return self._with(from_states(self.results.nodes))

    @functools.cached_property
    def _turned(self) -> Results | None:
        return self._with(turned_apart(self._forward))

    @functools.cached_property
    def _merged(self) -> Results | None:
        return self._with(merged_blocks(self.results.nodes) if self.results.rules.kinks else None)

    @functools.cached_property
    def _top_scores(self) -> list[Node]:
        """The maxima of matrix products, as attention takes them."""
        products: set[Node] = set()
        for node in self._forward:
            if node.op == "matmul" or not products.isdisjoint(node.args):
                products.add(node)
        return [node for node in self._forward if node.op == "max" and node in products]

    @functools.cached_property
    def _rescored(self) -> Results | None:
        """Where the registers are no wider than `compute`, the reruns have that error already."""
        rules = self.results.rules
        if rules.kinks and rules.unit > rules.fine and self._top_scores:
            return Results(self.results.targets, varied(rules, rescores=True))
        return None

    @functools.cached_property
    def _exact_variance(self) -> Results | None:
        """Norms are taken in the registers, so the noise of a narrower `compute` says nothing of this."""
        rules = self.results.rules
        if rules.unit <= rules.fine and any(node.op == "sqrt" for node in self._forward):
            return Results(self.results.targets, varied(rules, exact_variance=True))
        return None

    @functools.cached_property
    def _vast_scores(self) -> dict[Node, Any]:
        """Where the exponential of a few roundings of a score is beyond the range of `compute`."""
        rules = self.results.rules
        vast = math.log(rules.compute.largest) / (HEADROOM * rules.unit)
        return self._reached({node: abs(finite_part(node.value)) > vast for node in self._top_scores})

    @functools.cached_property
    def _exactly(self) -> Results:
        """In float64 next to nothing is rounding, so what radius is left belongs to kinks and ties."""
        return Results(self.results.targets, varied(rules_for("float64", None), kinks=True))

    @functools.cached_property
    def _chosen_alike(self) -> Results | None:
        return self._with(_choosing_alike if any(map(_is_choice, self.results.nodes)) else None)

    @functools.cached_property
    def _exactly_as_chosen(self) -> Results:
        return attrs.evolve(self._exactly, extra=_without_choices)

    def _with_any_choice(self, node: Node) -> Any:
        """Equal shares get equal noise, which cancels between upstream gradients of opposite signs. So ties
        also get their worst case, except where that piles up: behind matrix products, or in a long loop."""
        if self._chosen_alike is None:
            return None
        budget = Budget(self._chosen_alike, node)
        if budget.bound is None or any(each.op == "matmul" for each in self.results.nodes):
            return budget.confirmed
        ties, roundings = self._exactly.radii[node], self._exactly_as_chosen.radii[node]
        most = PILED_ROUNDINGS * self._exactly.rules.unit * finite_peak(node.value)
        if ties is None or (roundings is not None and np.median(roundings) > most):
            return budget.confirmed
        return np.minimum(budget.bound, budget.confirmed + ties)

    @functools.cached_property
    def _piled_up(self) -> float:
        return piling_up(self._forward, backward=self.results.rules.kinks)

    def _if_repeated(self, budget: Budget) -> Any:
        if budget.bound is None or self._piled_up == 1:
            return None
        return np.minimum(budget.bound, budget.confirmed * self._piled_up)

    @functools.cached_property
    def _overflows(self) -> dict[Node, Any]:
        largest = self.results.rules.limit / HEADROOM
        steps = [node for node in self.results.nodes if node.op in ("multiply", "matmul", "sum", "exp")]
        return self._reached({node: abs(finite_part(node.value)) > largest for node in steps})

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
        found = self._reached({node: abs(node.value) > math.sqrt(rules.limit) for node in upstream if fused})
        if sum(math.log(max(finite_peak(node.value), 1.0)) for node in inputs) <= room:
            return found
        sizes = [self._largest_reaching(node) for node in inputs]
        return {
            target: (sum(np.log(size[target]) for size in sizes) > room) | found.get(target, False)
            for target in self.results.kept
        }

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
    def _narrow_gradients(self) -> dict[Node, Any]:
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
            # That includes a broadcast operand's, before it is summed.
            forward = set(self._forward)
            for terms in (node.args[0] for node in self.results.nodes if node.op == "sum"):
                if terms not in forward:
                    lost[terms] = lost.get(terms, False) | (abs(terms.value) > rules.compute.largest / 2)
        return self._reached(lost, chunked=True)

    @functools.cached_property
    def _narrow_operands(self) -> dict[Node, Any]:
        """Matrix units take their operands in the case's dtype, so one that was computed must fit it."""
        rules = self.results.rules
        if rules.saved_largest >= rules.limit:
            return {}
        operands = [arg for node in self.results.nodes if node.op == "matmul" for arg in node.args]
        largest = rules.saved_largest / HEADROOM
        computed = [arg for arg in operands if patterns.core(arg).args]
        return self._reached({arg: abs(arg.value) > largest for arg in computed}, chunked=True)

    @functools.cached_property
    def _past_float16(self) -> dict[Node, Any]:
        """What depends on a step that float16 cannot hold. It excuses nothing, but explains a finding."""
        largest = format_of("float16").largest
        floats = (node for node in self._forward if node.args and node.value.dtype.kind == "f")
        return self._reached({node: abs(finite_part(node.value)) > largest for node in floats})

    def _from_stored(self, name: str) -> Any:
        """A kernel may compute one result from another as it is stored, as a norm from its residual sum."""
        tainted: dict[Node, Any] = {}
        for other, node in self.outputs.items():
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
    def _vanished(self) -> list[dict[Node, Any]]:
        """The results if divisors beyond compute's range are infinite: with borderline ones, and without."""
        rules = self.results.rules

        def beyond(largest: float, node: Node, value: Any, arrays: list[Any]) -> Any:
            if node.op in ("divide", "logistic") and finite_peak(arrays[1]) > largest:
                return np.where(abs(arrays[1]) > largest, arrays[0] * 0.0, value)
            return value

        limits = [rules.compute.largest * (1 + side * HEADROOM * rules.unit) for side in (-1, 1)]
        divisors = [node.args[1] for node in self.results.nodes if node.op in ("divide", "logistic")]
        if rules.compute.largest >= rules.limit or all(finite_peak(y.value) <= limits[0] for y in divisors):
            return []
        nodes, kept = self.results.nodes, self.results.kept
        return [rewritten(nodes, kept, functools.partial(beyond, limit)) for limit in limits]
