"""The constraint of at most k non-zeros."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._backend.fusion import stored_on_cpu, stored_on_gpu
from jaxreg._backend.reductions import sums
from jaxreg._core import arguments
from jaxreg._core.display import is_traced
from jaxreg._core.dtypes import cast_like
from jaxreg._core.selection import Where
from jaxreg.penalties.order_statistics import largest_entries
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
    k = None if k is None else setting("k", k, _nearest_whole if callable(k) else arguments.whole)
    fraction = None if fraction is None else setting("fraction", fraction, arguments.fraction)
    return single((TopKPerLeaf if per_leaf else TopK)(k, fraction), where)


class TopK(JointConstraint):
    k: Any
    fraction: Any
    name, is_convex = "top_k", False

    def violation(self, blocks: Arrays) -> jax.Array:
        rows = ([jnp.isnan(w).astype(jnp.int32), (w != 0).astype(jnp.int32)] for w in blocks)
        lost, nonzeros = sums(rows, None)
        k, validity = self._budget(blocks, lost == 0)
        return cast_like(nonzeros > k, validity) * validity

    def projection(self, blocks: Arrays, steps: Arrays, starts: Arrays | None) -> Arrays:
        # Zeroing an entry costs w²/step.
        costs = [w * jax.lax.rsqrt(step) for w, step in zip(blocks, steps, strict=True)]
        if steps[0].ndim:  # Each round of the search reads the costs.
            blocks, costs = stored_on_gpu((blocks, stored_on_cpu(costs)))
        k = self._k(sum(w.size for w in blocks))[0]
        kept, top = largest_entries(costs, k, starts and [start != 0 for start in starts])
        validity = self._budget(blocks, top >= 0)[1]
        return [validity * jnp.where(keep, w, 0) for keep, w in zip(kept, blocks, strict=True)]

    def scales(self, scales: Arrays) -> Arrays:
        # Or weights without a gradient yet would all be dropped first, whatever their size.
        size = sum(x.size for x in scales)
        mean = sums(([cast_like(x, scales[0])] for x in scales), None, is_costly=True)[0] / size
        least = stored_on_cpu(jnp.where(self._k(size)[0] < size, mean, 0))
        return [jnp.maximum(x, cast_like(least, x)) for x in scales]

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

    def _budget(self, blocks: Arrays, has_no_nan: jax.Array) -> tuple[jax.Array, jax.Array]:
        """k, and a factor of 1 that is NaN if k is invalid or an entry is NaN."""
        k, is_valid = self._k(sum(w.size for w in blocks))
        return k, cast_like(jnp.where(is_valid & has_no_nan, 1, jnp.nan), blocks[0])


class TopKPerLeaf(LeafTerm):
    k: Any
    fraction: Any
    name, is_constraint, is_convex = "top_k_per_leaf", True, False

    def value(self, w: jax.Array) -> jax.Array:
        return self._joint().violation([w])

    def prox(self, w: jax.Array, step: jax.Array) -> jax.Array:
        return self._joint().projection([w], [positive(step)], None)[0]

    def warm_prox(self, w: jax.Array, step: jax.Array, start: jax.Array) -> jax.Array:
        return self._joint().projection([w], [positive(step)], [start])[0]

    def scales(self, scales: Arrays) -> Arrays:
        return [self._joint().scales([x])[0] for x in scales]

    def check(self, paths: list[str], ws: list[Any]) -> None:
        for path, w in zip(paths, ws, strict=True):
            self._joint().check([path], [w])

    def _joint(self) -> TopK:
        return TopK(self.k, self.fraction)


def _nearest_whole(name: str, value: Any) -> Any:
    return arguments.whole(name, round(value, 0))
