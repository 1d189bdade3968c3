"""The digits that least squares loses to large residuals, won back with longer arithmetic.

An error in X of one rounding moves the solution by the squared condition number times the residual.
"""

import math

import jax
import jax.numpy as jnp

from jaxreg.linear.data import Data
from jaxreg.linear.moments import Moments, centred


def precise_pull(data: Data, moments: Moments, coef: jax.Array) -> jax.Array:
    """The loss's negative gradient near its minimum; 0 where that would add more error than not."""
    X, y = (centred(x, data.weights, data.fit_intercept)[1] for x in (data.X, data.y))
    info, lengths = jnp.finfo(X.dtype), jnp.sqrt(moments.curvature.diagonal())
    residuals = (y - X @ coef.T).T * jnp.sqrt(data.shares)

    # Leading halves are so short that their products, and the sums of those, are exact.
    bits = max((info.nmant - math.ceil(math.log2(len(X)))) // 2, 1)
    columns = jnp.column_stack([data.X, jnp.ones(len(X), X.dtype)])
    left, right = _leading_half(residuals.T, bits).T, _leading_half(columns, bits)
    sums = left @ right + (left @ (columns - right) + (residuals - left) @ columns)
    pull = jnp.where(lengths > 0, sums[:, :-1] - sums[:, -1:] * moments.x_mean, 0)

    is_near_0 = jnp.all((lengths == 0) | (jnp.abs(moments.x_mean) < 2.0 ** (bits - 2) * lengths))
    is_tame = jnp.abs(coef) @ lengths < info.eps**-0.3 * jnp.sqrt(moments.energy)
    return jnp.where(is_near_0 & is_tame[:, None], pull, 0)


def _leading_half(columns: jax.Array, bits: int) -> jax.Array:
    exponent = jnp.frexp(jnp.max(jnp.abs(columns), 0))[1]
    unit = jnp.ldexp(jnp.ones((), columns.dtype), exponent - bits)
    return jnp.round(columns / unit) * unit
