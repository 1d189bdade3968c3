"""Finding the k largest entries by counting, which is much quicker than a sort."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.packing import opaque
from jaxreg._core.reductions import sums
from jaxreg.penalties.term import Arrays

# A pass tries the middle, for a sure end, and these offsets from where a line predicts the answer.
_OFFSETS = -1 / 32, 0, 1 / 32
# The first pass tries these shares of the largest entry, and the smallest number above zero.
_FIRST_SHARES = 2**-1, 2**-3, 2**-8


class _Bracket(NamedTuple):
    """`many ≥ k` keys are at least `low`, and `few < k` are above `high`."""

    low: jax.Array
    high: jax.Array
    many: jax.Array
    few: jax.Array


def largest_entries(arrays: Arrays, k: jax.Array, top: jax.Array) -> Arrays:
    """Masks of the k entries of largest size, `top` being the largest. Ties go to the first.

    Zeros that tie are all kept.
    """
    size = sum(x.size for x in arrays)
    first = [*(_key(top * share) for share in _FIRST_SHARES), jnp.ones_like(_key(top))]
    found = _search(lambda: map(_key, arrays), k, size, _key(top), first)
    lasts = opaque([np.int32(size - 1 - n) for n in np.cumsum([0, *(x.size for x in arrays[:-1])])])

    def places() -> Iterable[jax.Array]:
        """For an entry that ties, its position from the end; otherwise -1."""
        for x, last in zip(arrays, lasts, strict=True):
            yield jnp.where(_key(x) == found.low, last - _positions(x.shape), -1)

    tied = found.many - found.few
    wanted = jnp.where(found.low == 0, tied, k - found.few)
    end = jnp.full_like(tied, size)
    cut = _search(places, wanted, tied, end, [end // 2] * len(first)).low
    pairs = zip(arrays, places(), strict=True)
    return [((_key(x) > found.low) | (place >= cut)) & (k > 0) for x, place in pairs]


def largest_in_rows(x: jax.Array, k: jax.Array) -> jax.Array:
    """A mask of the k greatest values along the last axis. Ties go to the first.

    For many short rows, the bookkeeping of `_search` costs more than the passes that it saves.
    """
    bits, length = np.iinfo(_key(x).dtype), x.shape[-1]
    keys = jnp.where(x < 0, -_key(x), _key(x))
    low, many = _bisect(keys, k, bits.min, bits.bits, jnp.full_like(keys[..., :1], length, "int32"))
    from_end = length - 1 - jax.lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)
    places = jnp.where(keys > low, length, jnp.where(keys == low, from_end, -1))
    return (places >= _bisect(places, k, 0, length.bit_length(), many)[0]) & (k > 0)


def _bisect(
    keys: jax.Array, k: jax.Array, low: int, bits: int, many: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Raise `low`, which `many` keys of each row reach, bit by bit while at least k reach it."""

    def halve(state: Any) -> Any:
        bit, low, many = state
        trial = low + (1 << bit)
        count = jnp.sum(keys >= trial, -1, np.int32, keepdims=True)
        return bit - 1, jnp.where(count >= k, trial, low), jnp.where(count >= k, count, many)

    start = keys.dtype.type(bits - 1), jnp.full_like(many, low, keys.dtype), many
    return jax.lax.while_loop(lambda s: (s[0] >= 0) & jnp.any(s[2] > k), halve, start)[1:]


def _search(
    keys: Callable[[], Iterable[jax.Array]], k: jax.Array, size: Any, top: jax.Array, first: Arrays
) -> _Bracket:
    """Narrow down until exactly k keys are at least `low`, or they tie there.

    `size` of the keys lie in [0, `top`]. They are made anew in each pass, which saves storing them.
    """

    def is_open(state: tuple[_Bracket, Arrays]) -> jax.Array:
        return (state[0].low < state[0].high) & (state[0].many > k) & (k > 0)

    def narrow(state: tuple[_Bracket, Arrays]) -> tuple[_Bracket, Arrays]:
        (low, high, many, few), trials = state
        trials = [jnp.clip(x, low + 1, high) for x in trials]
        counts = sums(([(key >= x).astype(jnp.int32) for x in trials] for key in keys()), None)
        for x, count in zip(trials, counts, strict=True):
            rises, falls = (count >= k) & (x > low), (count < k) & (x <= high)
            low, many = jnp.where(rises, x, low), jnp.where(rises, count, many)
            high, few = jnp.where(falls, x - 1, high), jnp.where(falls, count, few)
        width = (high - low).astype(jnp.float32)
        predicted = (many - k).astype(jnp.float32) / (many - few).astype(jnp.float32)
        shares: list[Any] = [0.5, *(jnp.clip(predicted + offset, 0, 0.999) for offset in _OFFSETS)]
        trials = [low + 1 + (share * width).astype(low.dtype) for share in shares]
        return _Bracket(low, high, many, few), trials

    none = jnp.zeros_like(top, jnp.int32)
    whole = _Bracket(0 * top, top, none + size, none)
    return jax.lax.while_loop(is_open, narrow, (whole, first))[0]


def _key(x: jax.Array) -> jax.Array:
    """The bits of |x|, which sort as the sizes do."""
    return jax.lax.bitcast_convert_type(jnp.abs(x), np.dtype(f"int{8 * x.dtype.itemsize}"))


def _positions(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
