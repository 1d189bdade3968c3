"""Elastic-net problems side by side, and how far a point is from solving them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linear.curvature import Curvature, take

# At a tolerance of t, the gradient must also balance the L1 penalty to within this times t.
# A tiny penalty hardly shows in the gap, and yet it picks the solution for wide data.
_BALANCE = 1e3


class Lanes(NamedTuple):
    """`½wᵀHw - products·w + energy/2 + Σ l1·|w| + ½Σ l2·w²`, with a row for each lane.

    A `pull` is `products - Hw`, the negative gradient of the loss.
    """

    curvature: Curvature
    scales: jax.Array  # The roots of the diagonal of H, or 1 for a column of zeros.
    products: jax.Array
    energy: jax.Array
    l1: jax.Array
    l2: jax.Array

    def pull(self, w: jax.Array) -> jax.Array:
        return self.products - self.curvature.times(w)

    def among(self, features: jax.Array) -> "Lanes":
        parts = (self.scales, self.products, self.l1, self.l2)
        scales, products, l1, l2 = (take(x, features, -1) for x in parts)
        return Lanes(self.curvature.among(features), scales, products, self.energy, l1, l2)

    def bound(self) -> jax.Array:
        """The largest pull that leaves a coefficient at 0, allowing for the rounding of y."""
        eps = jnp.finfo(self.l1.dtype).eps
        return self.l1 + 8 * eps * self.scales * jnp.sqrt(self.energy)[..., None]

    def gap(self, w: jax.Array, pull: jax.Array) -> jax.Array:
        """Relative to the objective at 0. The dual point is the residual, shrunk until feasible."""
        net = pull - self.l2 * w
        shrink = 1 / jnp.max(jnp.where(net == 0, 0, jnp.abs(net) / self.bound()), -1, initial=1)
        smooth = (self.energy - jnp.sum(w * (self.products + net), -1)) / 2
        slack = jnp.sum(jnp.abs(self.l1 * jnp.abs(w) - shrink[..., None] * net * w), -1)
        gap = (1 - shrink) ** 2 * jnp.abs(smooth) + slack
        return gap / jnp.where(self.energy == 0, 1, self.energy / 2)

    def is_open(self, w: jax.Array, pull: jax.Array, tol: jax.Array) -> jax.Array:
        """Whether a lane misses the tolerance, and rounding leaves room to do better."""
        net = pull - self.l2 * w
        imbalance = jnp.where(w == 0, jnp.abs(net) - self.l1, jnp.abs(net - jnp.sign(w) * self.l1))
        size = jnp.sqrt(self.energy) + jnp.linalg.norm(w * self.scales, axis=-1)
        rounding = 2 * jnp.finfo(w.dtype).eps * self.scales * size[..., None]
        allowed = jnp.where(self.gap(w, pull) > tol, 0, _BALANCE * tol)[..., None] * self.l1
        return jnp.any(imbalance > jnp.maximum(allowed, rounding), -1)
