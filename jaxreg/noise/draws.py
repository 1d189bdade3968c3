"""Drawing noise for the leaves of a tree, quickly. A leaf's draw depends on its path alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import taint
from jaxreg._core.dtypes import cast_like, wide_dtype, widen
from jaxreg._core.keys import Stream, named, occurs, sampler
from jaxreg._core.leaves import Leaves, Mask, pick
from jaxreg._core.packing import stored
from jaxreg._core.sharding import sharded_like, vary_like
from jaxreg._core.types import Number, PyTree
from jaxreg.noise.quantile import normal

Paths = tuple[tuple[str, ...], ...]
Arrays = list[jax.Array]


def add_noise(source: Stream, leaves: Leaves, mask: Mask, variance: Number) -> PyTree:
    """The tree with N(0, variance) added to the leaves under `mask`."""
    return leaves.replace(mask, _add(source, leaves.pick(mask), variance, paths_of(leaves, mask)))


def paths_of(leaves: Leaves, mask: Mask) -> Paths:
    return tuple(place.names for place in pick(leaves.places, mask))


def standard_normal(source: Stream, like: Sequence[jax.Array], paths: Paths) -> Arrays:
    """N(0, 1) of at least float32 for each array."""

    def draw(own: Stream, array: jax.Array) -> jax.Array:
        return normal(sampler(own), array.shape, wide_dtype(array))

    return _once(draw, wide_dtype, source, like, paths)


def events(source: Stream, like: Sequence[jax.Array], paths: Paths, chance: Number) -> Arrays:
    """For each array, bools that are true with probability `chance`."""
    return _once(lambda own, x: occurs(own, x.shape, chance), lambda _: bool, source, like, paths)


def shifted(array: jax.Array, deviation: jax.Array, unit: jax.Array) -> jax.Array:
    """`array + deviation·unit`, in the array's dtype."""
    deviation = cast_like(deviation, unit)
    return cast_like(taint(widen(array), deviation) + deviation * unit, array)


def _once(
    draw: Callable[[Stream, jax.Array], jax.Array],
    dtype: Callable[[jax.Array], Any],
    source: Stream,
    like: Sequence[jax.Array],
    paths: Paths,
) -> Arrays:
    def draw_all() -> Arrays:
        return [draw(named(source, repr(path)), x) for x, path in zip(like, paths, strict=True)]

    def zeros() -> Arrays:
        return [vary_like(jnp.zeros(array.shape, dtype(array)), source) for array in like]

    # XLA's CPU back end would draw again in every fusion that reads it: three times before Adam.
    noise = jax.lax.platform_dependent(cpu=lambda: stored(draw_all, zeros), default=draw_all)
    # On an explicit mesh, this keeps each device from drawing all of the noise.
    return jax.tree.map(sharded_like, noise, list(like))


@functools.partial(jax.jit, static_argnames="paths")
def _add(source: Stream, arrays: Arrays, variance: Number, paths: Paths) -> Arrays:
    pairs = zip(arrays, standard_normal(source, arrays, paths), strict=True)
    return [shifted(array, jnp.sqrt(cast_like(variance, unit)), unit) for array, unit in pairs]
