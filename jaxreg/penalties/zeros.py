"""Counting exact zeros."""

import jax
import jax.numpy as jnp

from jaxreg._backend.reductions import sums
from jaxreg._core.data import as_arrays
from jaxreg._core.dtypes import total
from jaxreg._core.leaves import Leaves
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.types import PyTree


def sparsity(params: PyTree, *, where: Where = None) -> jax.Array:
    """The fraction of selected entries that are exactly zero; NaN if any of them is NaN.

    >>> print(jaxreg.sparsity({"w": jnp.array([0.0, 1.0, 0.0, 2.0])}))
    0.5
    """
    leaves = Leaves.of(as_arrays(params, "params"))
    return fraction_of_zeros(leaves.pick(as_selection(where).mask(leaves)))


@jax.jit
def fraction_of_zeros(arrays: list[jax.Array]) -> jax.Array:
    # Counted in integers: a float32 sum of ones stops growing at 2²⁴.
    counts = [sums([[(w == 0).astype(int), jnp.isnan(w).astype(int)]], None) for w in arrays]
    zeros = [jnp.where(lost > 0, jnp.nan, count) for count, lost in counts]
    # Hidden from XLA, which would multiply by a rounded reciprocal and could exceed 1.
    return total(zeros) / jax.lax.optimization_barrier(float(sum(w.size for w in arrays)))
