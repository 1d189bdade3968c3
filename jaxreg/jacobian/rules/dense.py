"""Matrix products: the weight's gradient is Σₜ aₜ gₜᵀ (Goodfellow 2015)."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxreg._core.dtypes import is_float
from jaxreg._core.program import Op
from jaxreg.jacobian.rules.factoring import Factor, Factoring


def dense(op: Op, index: int) -> Factoring | None:
    if not is_float(op.outputs[0].aval):
        return None
    contracted, stacked = op.params["dimension_numbers"]
    free = [
        tuple(a for a in range(len(x.shape)) if a not in (*contracted[i], *stacked[i]))
        for i, x in enumerate(op.inputs)
    ]
    other = 1 - index
    stack = len(stacked[index])
    positions = math.prod(op.inputs[other].shape[axis] for axis in free[other])

    def merge_positions(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:stack], positions, *x.shape[stack + len(free[other]) :])

    def read_input(operands: Sequence[jax.Array], cotangent: jax.Array) -> jax.Array:
        order = (*stacked[other], *free[other], *contracted[other])
        return merge_positions(jnp.transpose(operands[other], order))

    def read_cotangent(operands: Sequence[jax.Array], cotangent: jax.Array) -> jax.Array:
        if index == 0:  # The output's axes are: stacked, free on the left, free on the right.
            own = range(stack, stack + len(free[0]))
            cotangent = jnp.moveaxis(cotangent, own, range(-len(own), 0))
        return merge_positions(cotangent)

    factors = (
        Factor(tuple(contracted[index]), read_input, uses_cotangent=False),
        Factor(free[index], read_cotangent, uses_cotangent=True),
    )
    return Factoring(tuple(stacked[index]), positions, factors)
