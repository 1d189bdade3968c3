"""Equivalent forms of operations that compile better once each has many cotangents."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxreg._core.program import Op
from jaxreg.jacobian.primitives import ELEMENTWISE


def apply_quickly(op: Op, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """`op.apply(operands)`."""
    if op.name not in ELEMENTWISE or op.outputs[0].shape[:1] != (1,):
        return op.apply(operands)
    # The penalty's gradient sums elementwise operations over output directions. JAX 0.10 on CPU
    # does that ten times slower when the batch axis of length 1 is in the way.
    squeezed = [jnp.squeeze(x, 0) if jnp.ndim(x) else x for x in operands]
    results = [_tanh(*squeezed)] if op.name == "tanh" else op.apply(squeezed)
    return [jnp.expand_dims(result, 0) for result in results]


@jax.custom_jvp
def _tanh(x: jax.Array) -> jax.Array:
    return jnp.tanh(x)


# One product for each cotangent, where JAX 0.10's own rule takes three operations.
_tanh.defjvps(lambda tangent, y, _: tangent * ((1 + y) * (1 - y)))
