"""A state that is turned at every step, which a chunked kernel leaves still by turning queries and keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_peak, widen
from ..graph.node import Node, read
from ..graph.rules import Rules
from .bound import Extra
from .recurrences import CHUNK

# The query and the key are each rounded once they are turned.
TURNED_ROUNDINGS = 2


def _wave_of(node: Node) -> Node | None:
    """The sine or cosine of an input's angles, of which the node is all or part."""
    wave = patterns.unmoved(node)
    return wave if patterns.is_wave(wave) and not wave.args[0].constant else None


def turned_apart(forward: Sequence[Node]) -> Extra | None:
    """The turn from one token to another is then the difference of two whole turns. However small it is, its
    sine is off by a rounding of 1, and by that of the angles' running sum."""
    sizes: dict[Node, float] = {}  # by array of angles: how large a chunk's sum of them can be

    def latest_turn(node: Node, *earlier: Any) -> Any:
        """The angles that the node was last turned by. A rotary embedding has the same ones in each layer."""
        for which, arg in enumerate(node.args if node.op == "multiply" else ()):
            if (wave := _wave_of(arg)) is not None:
                turn = wave.args[0], arg.params[0].first if arg.op == "move" else 0
                if (before := earlier[1 - which]) not in (None, turn):
                    sizes.update({angles: CHUNK * finite_peak(angles.value) for angles, _ in (before, turn)})
                return turn
        return max(filter(None, earlier), key=lambda turn: turn[0].index, default=None)

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        if _wave_of(node) is not node or node.args[0] not in sizes:
            return ball
        error = TURNED_ROUNDINGS * max(rules.unit, rules.operand_unit) + sizes[node.args[0]] * rules.fine
        return widen(ball, np.full(node.value.shape, error))

    read(forward, (), latest_turn)
    return extra if sizes else None
