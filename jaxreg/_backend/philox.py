"""Philox4x32-10 (Salmon et al. 2011), with all four words of each block put to use.

JAX's own `philox4x32` spends a block on each element. Here four neighbours share one, and as a GPU
thread handles four neighbours, it computes that block once.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from jaxreg._core.keys import Stream

MOST_ELEMENTS = 2**31  # Positions are counted in 32 bits, and an element may take two words.
_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)


def sampler(source: Stream) -> jax.Array:
    """A key for one draw of at most `MOST_ELEMENTS` numbers of 32 or 64 bits."""
    return jax.random.wrap_key_data(source, impl=_GENERATOR)


def block(key: jax.Array, counter: Sequence[Any]) -> list[jax.Array]:
    """Four random words, from a key of two words and a counter of four."""
    (first, second), (a, b, c, d) = key, counter
    for _ in range(10):
        high_a, high_c = jax.lax.mulhi(_MULTIPLIERS[0], a), jax.lax.mulhi(_MULTIPLIERS[1], c)
        a, b, c, d = (
            high_c ^ b ^ first,
            _MULTIPLIERS[1] * c,
            high_a ^ d ^ second,
            _MULTIPLIERS[0] * a,
        )
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return [a, b, c, d]


def _bits(source: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    if width == 64:
        return jax.lax.bitcast_convert_type(_bits(source, 32, (*shape, 2)), np.uint64)
    position = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    # Half of the stream is the key and half is in the counter, so no two streams share a block.
    a, b, c, d = block(source[:2], [position >> 2, np.uint32(0), source[2], source[3]])
    is_odd = position & 1 == 1
    return jnp.where(position & 2 == 0, jnp.where(is_odd, b, a), jnp.where(is_odd, d, c))


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("this key is for one draw; derive others with jaxreg._core.keys")


_GENERATOR = define_prng_impl(
    key_shape=(4,), random_bits=_bits, seed=_refuse, split=_refuse, fold_in=_refuse, name="philox"
)
