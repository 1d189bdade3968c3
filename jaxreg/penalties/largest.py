"""Keeping the k largest entries, without a sort."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import arguments
from jaxreg._core.display import is_traced
from jaxreg._core.dtypes import cast_like, total
from jaxreg._core.selection import Where
from jaxreg.penalties.penalty import Penalty, single
from jaxreg.penalties.settings import Setting, setting
from jaxreg.penalties.term import Arrays, JointConstraint, LeafTerm, positive

_MOST_ENTRIES = 2**31 - 1


def top_k(
    k: Setting | None = None,
    *,
    fraction: Setting | None = None,
    per_leaf: bool = False,
    where: Where = None,
) -> Penalty:
    """The constraint of at most `k` non-zeros, or that `fraction` of the entries.

    They are counted over all the selected leaves together, unless `per_leaf`. The projection
    keeps the largest entries, and never more than `k`, ties or not.

    >>> print(jaxreg.top_k(2).prox(jnp.array([1.0, -3.0, 0.5, 2.0]), 1.0))
    [ 0. -3.  0.  2.]
    """
    if (k is None) == (fraction is None):
        raise ValueError("top_k needs either k or fraction")
    k = None if k is None else setting("k", k, _whole)
    fraction = None if fraction is None else setting("fraction", fraction, arguments.fraction)
    return single((TopKPerLeaf if per_leaf else TopK)(k, fraction), where)


class TopK(JointConstraint):
    k: Any
    fraction: Any
    name = "top_k"

    def violation(self, blocks: Arrays) -> jax.Array:
        k, validity = self._budget(blocks)
        return cast_like(_count([w != 0 for w in blocks]) > k, validity) * validity

    def projection(self, blocks: Arrays, steps: Arrays) -> Arrays:
        k, validity = self._budget(blocks)
        # Zeroing an entry costs w²/step. The bits of positive floats sort as the floats do.
        costs = [jnp.abs(w) * jax.lax.rsqrt(step) for w, step in zip(blocks, steps, strict=True)]
        whole = np.dtype(f"int{8 * validity.dtype.itemsize}")
        kept = _largest([jax.lax.bitcast_convert_type(cost, whole) for cost in costs], k)
        return [validity * jnp.where(keep, w, 0) for keep, w in zip(kept, blocks, strict=True)]

    def scales(self, scales: Arrays) -> Arrays:
        # Or weights without a gradient yet would all be dropped first, whatever their size.
        mean = total([x.sum() for x in scales]) / sum(x.size for x in scales)
        is_binding = self._k(sum(x.size for x in scales))[0] < sum(x.size for x in scales)
        return [jnp.maximum(x, cast_like(jnp.where(is_binding, mean, 0), x)) for x in scales]

    def check(self, paths: list[str], ws: list[Any]) -> None:
        size = sum(map(np.size, ws))
        place = repr(paths[0]) if len(paths) == 1 else "the selection"
        if size > _MOST_ENTRIES:
            raise ValueError(f"top_k counts up to {_MOST_ENTRIES} entries, but {place} has {size}")
        if self.k is not None and not is_traced(self.k) and self.k > size:
            raise ValueError(f"k is {self.k}, but {place} has only {size} entries")

    def _k(self, size: int) -> tuple[jax.Array, jax.Array]:
        """k, and whether it is valid."""
        if self.k is not None:
            return jnp.asarray(self.k, jnp.int32), (self.k >= 0) & (self.k <= size)
        k = jnp.round(self.fraction * float(size)).astype(jnp.int32)
        return jnp.where(self.fraction == 1, size, jnp.minimum(k, size)), jnp.array(True)

    def _budget(self, blocks: Arrays) -> tuple[jax.Array, jax.Array]:
        """k, and a factor of 1 that is NaN if k is invalid or an entry is NaN."""
        k, is_valid = self._k(sum(w.size for w in blocks))
        is_valid &= ~jnp.isnan(total([jnp.abs(w).sum() for w in blocks]))
        return k, cast_like(jnp.where(is_valid, 1, jnp.nan), blocks[0])


class TopKPerLeaf(LeafTerm):
    k: Any
    fraction: Any
    name, is_constraint = "top_k_per_leaf", True

    def value(self, w: jax.Array) -> jax.Array:
        return self._joint().violation([w])

    def prox(self, w: jax.Array, step: jax.Array) -> jax.Array:
        return self._joint().projection([w], [positive(step)])[0]

    def scales(self, scales: Arrays) -> Arrays:
        return [self._joint().scales([x])[0] for x in scales]

    def check(self, paths: list[str], ws: list[Any]) -> None:
        for path, w in zip(paths, ws, strict=True):
            self._joint().check([path], [w])

    def _joint(self) -> TopK:
        return TopK(self.k, self.fraction)


def _whole(name: str, value: Any) -> Any:
    """An integer, as float32 cannot count past 2²⁴. A bad traced one is -1."""
    if not is_traced(value):
        return np.int64(arguments.count(name, value, minimum=0))
    is_valid = (arguments.nonnegative(name, value) >= 0) & (value == jnp.round(value))
    return jnp.where(is_valid, value.astype(jnp.int32), -1).reshape(())


def _largest(keys: Arrays, k: jax.Array) -> Arrays:
    """Masks of the k largest of integers that are at least 0. Ties go to the first entries."""
    size = sum(key.size for key in keys)
    top = functools.reduce(jnp.maximum, [jnp.max(key, initial=0) for key in keys])
    cut, at_least, above = _search(lambda x: _count([key >= x for key in keys]), k, size, top)

    def ties(x: Any) -> Arrays:
        starts = np.cumsum([0, *(key.size for key in keys)])
        return [
            (key == cut) & (size - 1 - int(start) - _positions(key.shape) >= x)
            for key, start in zip(keys, starts, strict=False)
        ]

    # Zeros that tie stay zeros, whichever of them are kept.
    tied = at_least - above
    wanted = jnp.where(cut == 0, tied, k - above)
    last, *_ = _search(lambda x: _count(ties(x)), wanted, tied, jnp.full_like(cut, size, jnp.int32))
    return [((key > cut) | tie) & (k > 0) for key, tie in zip(keys, ties(last), strict=True)]


def _search(count_from: Any, k: Any, size: Any, top: jax.Array) -> tuple[Any, Any, Any]:
    """An x with `count_from(x) == k`, or else the largest with more; and the counts around it.

    `count_from` falls from `size` at 0 to 0 above `top`.
    """

    def is_open(state: Any) -> jax.Array:
        low, high, many, _ = state
        return (low < high) & (many > k) & (k > 0)

    def narrow(state: Any) -> Any:
        low, high, many, few = state
        middle = high - (high - low) // 2
        found = count_from(middle)
        up, down = (middle, high, found, few), (low, middle - 1, many, found)
        return tuple(jnp.where(found >= k, a, b) for a, b in zip(up, down, strict=True))

    none = jnp.zeros_like(top, jnp.int32)
    low, _, many, few = jax.lax.while_loop(is_open, narrow, (0 * top, top, none + size, none))
    return low, many, few


def _count(masks: Arrays) -> jax.Array:
    return functools.reduce(jnp.add, [jnp.sum(mask, dtype=jnp.int32) for mask in masks])


def _positions(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
