"""Costly work that is seldom needed, and stays skipped under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.display import is_traced
from jaxreg._core.types import PyTree


def either(flags: Any, if_any: Callable[[], PyTree], otherwise: Callable[[], PyTree]) -> PyTree:
    """`if_any()` for all lanes if any has a flag set. A concrete choice compiles one side only."""
    if not is_traced(flags):
        return if_any() if np.any(flags) else otherwise()
    return jax.lax.cond(in_any_lane(flags), if_any, otherwise)


@jax.custom_batching.custom_vmap
def in_any_lane(flags: jax.Array) -> jax.Array:
    """One answer for all lanes of any enclosing `vmap`, so that a `cond` on it really skips."""
    return jnp.any(flags)


in_any_lane.def_vmap(lambda _size, _is_batched, flags: (in_any_lane(flags), False))
