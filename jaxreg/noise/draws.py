"""Drawing Gaussian noise for the leaves of a tree, quickly."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import taint
from jaxreg._core.dtypes import cast_like, wide_dtype, widen
from jaxreg._core.keys import Stream, named, sampler
from jaxreg._core.leaves import Leaves, Mask, pick
from jaxreg._core.packing import stored
from jaxreg._core.sharding import sharded_like
from jaxreg._core.types import Number, PyTree

Paths = tuple[tuple[str, ...], ...]


def add_noise(source: Stream, leaves: Leaves, mask: Mask, variance: Number) -> PyTree:
    """The tree with N(0, variance) added to the leaves under `mask`."""
    return leaves.replace(mask, _add(source, leaves.pick(mask), variance, paths_of(leaves, mask)))


def paths_of(leaves: Leaves, mask: Mask) -> Paths:
    return tuple(place.names for place in pick(leaves.places, mask))


def standard_normal(source: Stream, like: Sequence[jax.Array], paths: Paths) -> list[jax.Array]:
    """N(0, 1) of at least float32 for each array. A leaf's draw depends on its path alone."""

    def draw() -> list[jax.Array]:
        return [
            jax.random.normal(sampler(named(source, repr(path))), array.shape, wide_dtype(array))
            for array, path in zip(like, paths, strict=True)
        ]

    def zeros() -> list[jax.Array]:
        return [jnp.zeros(array.shape, wide_dtype(array)) for array in like]

    # XLA's CPU back end would draw again in every fusion that reads it: three times before Adam.
    noise = jax.lax.platform_dependent(cpu=lambda: stored(draw, zeros), default=draw)
    # On an explicit mesh, this keeps each device from drawing all of the noise.
    return jax.tree.map(sharded_like, noise, list(like))


@functools.partial(jax.jit, static_argnames="paths")
def _add(
    source: Stream, arrays: list[jax.Array], variance: Number, paths: Paths
) -> list[jax.Array]:
    noisy = []
    for array, noise in zip(arrays, standard_normal(source, arrays, paths), strict=True):
        deviation = jnp.sqrt(cast_like(variance, noise))
        noisy.append(cast_like(taint(widen(array), deviation) + deviation * noise, array))
    return noisy
