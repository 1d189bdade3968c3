"""A sum for each of many leaves, in few kernels."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreg._backend.fusion import stored_on_gpu, with_siblings
from jaxreg._backend.platform import is_cpu
from jaxreg._core.packing import Blocks, map_stacked
from jaxreg._core.sharding import is_spread
from jaxreg.penalties.term import Arrays

_PARTS = 1024  # Enough to occupy a large GPU.


def leaf_totals(function: Callable[[jax.Array], jax.Array], leaves: Arrays) -> jax.Array:
    """The vector of `function(leaf).sum()`, for an elementwise `function`."""
    if is_cpu() or any(map(is_spread, leaves)):
        totals = map_stacked(lambda x: function(x).sum(), leaves)
        return Blocks(totals).join(totals)[0].ravel()

    # A GPU sums in two stages, and would launch the second one for each leaf.
    def parts(x: jax.Array) -> jax.Array:
        count = math.gcd(x.size, _PARTS)
        partial = function(with_siblings(x)).reshape(count, x.size // count).sum(1)
        return jnp.pad(partial, (0, _PARTS - count))

    return stored_on_gpu(jnp.stack(stored_on_gpu(list(map(parts, leaves)))).sum(1))
