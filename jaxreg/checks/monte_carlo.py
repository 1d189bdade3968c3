"""Monte-Carlo means, their intervals and the verdict."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core.chunks import map_in_chunks
from jaxreg._core.keys import Stream, numbered
from jaxreg._core.types import Number

FEWEST_SAMPLES = 8
_CHUNK_ELEMENTS = 2**22
_NORMAL_QUANTILE = 1.959964


class Estimate(NamedTuple):
    mean: jax.Array
    stderr: jax.Array


def draw(
    sample: Callable[[Stream], jax.Array], source: Stream, samples: int, footprint: int
) -> jax.Array:
    """`sample` on independent streams, where one sample holds about `footprint` elements."""
    streams = jax.vmap(lambda index: numbered(source, index))(jnp.arange(samples))
    return map_in_chunks(jax.vmap(sample), streams, _CHUNK_ELEMENTS // footprint)


def estimate(draws: jax.Array) -> Estimate:
    mean = draws.mean()
    return Estimate(mean, root_mean_square(draws - mean) / (len(draws) - 1) ** 0.5)


def root_mean_square(x: jax.Array) -> jax.Array:
    # Scaled, because the square of 1e-20 underflows in float32.
    scale = jnp.maximum(jnp.abs(x).max(), jnp.finfo(x.dtype).tiny)
    return scale * jnp.sqrt(jnp.mean((x / scale) ** 2))


def half_width(stderr: jax.Array, samples: int) -> jax.Array:
    """Half of a 95% interval, with Student's quantile from its expansion in 1/(samples - 1)."""
    z, dof = _NORMAL_QUANTILE, samples - 1
    return stderr * (z + (z**3 + z) / (4 * dof) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * dof**2))


def verdict(
    measured: Estimate, samples: int, predicted: jax.Array, tolerance: Number
) -> tuple[jax.Array, jax.Array]:
    """Whether the 95% interval lies inside the band round `predicted`, and whether outside it."""
    distance, band = jnp.abs(measured.mean - predicted), tolerance * jnp.abs(predicted)
    margin = half_width(measured.stderr, samples)
    return distance + margin <= band, distance - margin > band
