"""`jax.random.normal`, to within rounding, in less time on CPU.

XLA's `erf_inv` waits on a long chain of dependent selects and products. Here the normal quantile
of u is u times one polynomial, whose halves are evaluated side by side.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_DEGREE, _OFFSET = 15, 4.0
# The range of √(offset - log(1 - u²)) for the u that float32 has in (-1, 1).
_LOW, _HIGH = _OFFSET**0.5, (_OFFSET + 16) ** 0.5


def normal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if dtype != np.float32:
        return jax.random.normal(key, shape, dtype)
    return quantile(jax.random.uniform(key, shape, dtype, np.nextafter(np.float32(-1), 0), 1))


@functools.partial(jax.jit, inline=True)
def quantile(u: jax.Array) -> jax.Array:
    """`√2·erf_inv(u)`."""
    depth = jnp.sqrt(_OFFSET - jnp.log((1 - u) * (1 + u)))
    return u * _polynomial(_coefficients(), (2 * depth - (_LOW + _HIGH)) * (1 / (_HIGH - _LOW)))


@functools.cache
def _coefficients() -> list[float]:
    def ratio(x: float) -> float:
        depth = (x * (_HIGH - _LOW) + _LOW + _HIGH) / 2
        u = np.sqrt(-np.expm1(_OFFSET - depth**2))
        return statistics.NormalDist().inv_cdf((1 + u) / 2) / u

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(ratio), _DEGREE)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def _polynomial(coefficients: Sequence[Any], x: jax.Array) -> jax.Array:
    """By Estrin's scheme, for a number of coefficients that is a power of 2."""
    pairs = [a + b * x for a, b in zip(coefficients[::2], coefficients[1::2], strict=True)]
    return pairs[0] if len(pairs) == 1 else _polynomial(pairs, x * x)
