"""Primitives that hold more of the reference, as jaxprs.

The reference runs with jit disabled, so most of its loops and branches are Python's. These arrive from
inside what jax traces regardless, such as `jax.checkpoint`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from kernfuzz.backends.jax_truth.table import maps


def _run(jaxpr: Any, *arguments: Any) -> list[Any]:
    closed = hasattr(jaxpr, "consts")
    return jaxpr_as_fun(jaxpr)(*arguments) if closed else jax.core.eval_jaxpr(jaxpr, (), *arguments)


@maps("control", "jit", "remat2")
def _call(*arguments: Any, jaxpr: Any, **_: Any) -> list[Any]:
    return _run(jaxpr, *arguments)


@maps("control", "cond")
def _cond(index: Any, *operands: Any, branches: Any, **_: Any) -> list[Any]:
    return _run(branches[int(index)], *operands)


@maps("exact", "platform_index")
def _platform_index(*, platforms: Any) -> Any:
    """The branch for a CPU, or else the default, which is None."""
    return np.int32(next(index for index, names in enumerate(platforms) if names is None or "cpu" in names))


@maps("control", "while")
def _while(
    *operands: Any, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int, **_: Any
) -> list[Any]:
    for_cond, operands = operands[:cond_nconsts], operands[cond_nconsts:]
    for_body, state = operands[:body_nconsts], list(operands[body_nconsts:])
    while (going := _run(cond_jaxpr, *for_cond, *state)[0]).any():
        stepped = _run(body_jaxpr, *for_body, *state)
        # Under vmap, each member of the batch stops at its own time.
        state = [
            jnp.where(jnp.expand_dims(going, range(going.ndim, jnp.ndim(new))), new, old)
            if going.ndim
            else new
            for new, old in zip(stepped, state, strict=True)
        ]
    return state


@maps("control", "scan")
def _scan(*operands: Any, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Any]:
    if "ft_in" in params:  # since jax 0.11
        fixed, carry, inputs = map(list, params["ft_in"].update(operands).unpack())
    else:
        first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
        fixed, carry, inputs = map(list, (operands[:first], operands[first:last], operands[last:]))
    num_carry = len(carry)
    if not length:
        return carry + [jnp.zeros((0, *aval.shape), aval.dtype) for aval in jaxpr.out_avals[num_carry:]]
    rows = {}
    for step in reversed(range(length)) if reverse else range(length):
        results = _run(jaxpr, *fixed, *carry, *(each[step] for each in inputs))
        carry, rows[step] = results[:num_carry], results[num_carry:]
    return carry + [jnp.stack(column) for column in zip(*map(rows.get, range(length)), strict=True)]
