"""Mapping and summing over many items in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxreg._core.dtypes import cast_like, total, wide_dtype, widen
from jaxreg._core.leaves import pick, put
from jaxreg._core.program import without_closure
from jaxreg._core.sharding import vary_like, varying_axes
from jaxreg._core.types import PyTree


def map_in_chunks(
    function: Callable[[PyTree], PyTree], items: PyTree, limit: int, devices: int = 1
) -> PyTree:
    """A vectorized function, on at most `limit` items per device at a time, in its gradient too."""
    length = len(jax.tree.leaves(items)[0])
    if limit * devices >= length:
        return function(items)
    results = map_in_turn(function, _dealt(items, length, limit, devices))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:length], results)


def mean_in_chunks(
    function: Callable[[PyTree], jax.Array], items: PyTree, limit: int, devices: int = 1
) -> jax.Array:
    """`map_in_chunks(...).mean()`, with a gradient that does not compute each chunk twice."""
    length = len(jax.tree.leaves(items)[0])
    if limit * devices >= length:
        return function(items).mean()
    chunks = _dealt(items, length, limit, devices)
    count, size = jax.tree.leaves(chunks)[0].shape[:2]

    if count * size == length:
        return sum_in_turn(lambda chunk: function(chunk).sum() / length, chunks)

    def share(chunk: tuple[PyTree, jax.Array]) -> jax.Array:
        values = function(chunk[0])
        return jnp.where(chunk[1] < length, values, 0).sum() / length

    return sum_in_turn(share, (chunks, jnp.arange(count * size).reshape(size, count).T))


def map_in_turn(function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), items)


def sum_in_turn(function: Callable[[PyTree], jax.Array], items: PyTree) -> jax.Array:
    """The sum of a scalar over items. Each item's gradient is taken as soon as its value is."""
    items = jax.tree.map(lambda x: vary_like(x, items), items)
    term, constants = without_closure(function, jax.tree.map(lambda x: x[0], items))
    shared = len(constants)

    def summed(arrays: list[Any]) -> jax.Array:
        return map_in_turn(lambda item: term(arrays[:shared] + item), arrays[shared:]).sum()

    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (arrays,), moving = primals, [not isinstance(t, SymbolicZero) for t in tangents[0]]
        changes, local = (
            pick(tangents[0], moving),
            [varying_axes(x) == varying_axes(arrays) for x in arrays],
        )
        if not all(pick(local, moving)):  # Under shard_map its gradient would sum over devices.
            return jax.jvp(
                lambda x: summed(put(arrays, moving, x)), (pick(arrays, moving),), (changes,)
            )
        # Or an enclosing scan would hoist part of each step, and store it for all the items.
        arrays = put(arrays, local, jax.lax.optimization_barrier(pick(arrays, local)))

        def step(sums: list[jax.Array], item: list[jax.Array]) -> tuple[Any, Any]:
            given = arrays[:shared] + item
            value, gradients = jax.value_and_grad(lambda x: term(put(given, moving, x)))(
                pick(given, moving)
            )
            added = [a + widen(b) for a, b in zip(sums, gradients, strict=False)]
            return added, (value, gradients[len(sums) :])

        zeros = [jnp.zeros_like(x, wide_dtype(x)) for x in pick(arrays[:shared], moving[:shared])]
        sums, (values, rows) = jax.lax.scan(
            jax.checkpoint(step, prevent_cse=False), zeros, arrays[shared:]
        )
        change = total(
            [jnp.sum(widen(g) * widen(t)) for g, t in zip(sums + rows, changes, strict=True)]
        )
        return values.sum(), cast_like(change, values)

    with_derivative = jax.custom_jvp(summed)
    with_derivative.defjvp(derivative, symbolic_zeros=True)
    return with_derivative(constants + jax.tree.leaves(items))


def _dealt(items: PyTree, length: int, limit: int, devices: int) -> PyTree:
    """Items as (chunks, size, ...), padded with copies of the last one.

    They are dealt out like cards, so that each chunk of a sharded batch lies on all devices.
    """
    limit, share = max(limit, 1), -(-length // devices)
    even = -(-share // -(-share // limit))
    size = devices * next(
        (size for size in range(limit, limit // 2, -1) if share % size == 0), even
    )

    def deal(x: jax.Array) -> jax.Array:
        padded = jnp.concatenate([x, jnp.repeat(x[-1:], -length % size, 0)]) if length % size else x
        return padded.reshape(size, -1, *x.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(deal, items)
