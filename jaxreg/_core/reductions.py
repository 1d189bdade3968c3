"""Several reductions in one pass over memory.

XLA's CPU back end stores what two reductions share, and reads it back for each. A reduction with
several operands is one loop, but it is vectorized only for integers or along a short outer axis.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxreg._core.packing import opaque
from jaxreg._core.sharding import is_spread

Axes: TypeAlias = tuple[int, ...] | None
Arrays: TypeAlias = Sequence[jax.Array]

_FEWEST_ENTRIES, _MOST_CHAINED = 2**14, 8
_FOLDS = sorted(range(5, 30), key=lambda fold: abs(fold - 10))


def sums(rows: Iterable[Arrays], axes: Axes, *, maxima: int = 0) -> list[jax.Array]:
    """For each column of `rows`, the sum over `axes` and over the rows.

    The arrays of a row have one shape. Results keep `axes` with length 1, unless that is `None`.
    The first `maxima` columns get their maximum instead, which is at least 0. Do not
    differentiate it.
    """
    columns = list(zip(*(_begun(list(row), axes, maxima) for row in rows), strict=True))

    def total(column: Arrays) -> jax.Array:
        return _combined(jnp.sum, [x.sum(axes, x.dtype, keepdims=axes is not None) for x in column])

    return [largest(x, axes, 0) if i < maxima else total(x) for i, x in enumerate(columns)]


def largest(arrays: Iterable[jax.Array], axes: Axes, initial: Any = -jnp.inf) -> jax.Array:
    """The maximum over `axes` and over the arrays, shaped as in `sums`. It may drop NaN."""
    parts = [jnp.max(x, axes, keepdims=axes is not None, initial=initial) for x in arrays]
    return _combined(jnp.max, parts)


def fold_of(length: int) -> int | None:
    """Into how many equal parts `sums` cuts an axis, if it can."""
    return next((fold for fold in _FOLDS if length % fold == 0), None)


def _combined(reduce: Any, parts: Arrays) -> jax.Array:
    if len(parts) == 1:
        return parts[0]
    # XLA would copy a long chain of additions into each of its users, and compile for minutes.
    stack = opaque(jnp.stack(opaque(parts))) if len(parts) > _MOST_CHAINED else jnp.stack(parts)
    return reduce(stack, 0).astype(stack.dtype)


def _begun(row: list[jax.Array], axes: Axes, maxima: int) -> Arrays:
    """Smaller arrays with the same sums and maxima."""
    shape = row[0].shape
    axes = tuple(range(len(shape))) if axes is None else axes
    if len(row) == 1 or row[0].size < _FEWEST_ENTRIES or not axes or any(map(is_spread, row)):
        return row
    if jnp.issubdtype(row[0].dtype, jnp.integer):
        return [jnp.expand_dims(x, axes) for x in _reduced(row, axes, maxima)]
    axis = max(axes, key=shape.__getitem__)
    fold = fold_of(shape[axis])
    if fold is None:
        if shape[axis] < _FOLDS[0]:
            return row
        main, rest = zip(*(jnp.split(x, [shape[axis] // 10 * 10], axis) for x in row), strict=True)
        pairs = zip(_begun(list(main), axes, maxima), rest, strict=True)
        return [jnp.concatenate(pair, axis) for pair in pairs]
    folded = [x.reshape(*shape[:axis], fold, -1, *shape[axis + 1 :]) for x in row]
    return _reduced(folded, (axis,), maxima)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _reduced(row: list[jax.Array], axes: tuple[int, ...], maxima: int) -> list[jax.Array]:
    def combine(a: Arrays, b: Arrays) -> list[jax.Array]:
        return [*map(jnp.maximum, a[:maxima], b[:maxima]), *map(jnp.add, a[maxima:], b[maxima:])]

    return jax.lax.reduce(row, [x.dtype.type(0) for x in row], combine, axes)


@_reduced.defjvp
def _reduced_jvp(axes: tuple[int, ...], maxima: int, primals: Any, tangents: Any) -> Any:
    changes = [x.sum(axes) * int(i >= maxima) for i, x in enumerate(tangents[0])]
    return _reduced(primals[0], axes, maxima), changes
