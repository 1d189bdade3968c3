"""Budgets on the norm of all the selected leaves together."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import limit
from jaxreg._core.reductions import largest, sums
from jaxreg._core.selection import Where
from jaxreg.penalties.euclidean import norm, within_norms
from jaxreg.penalties.groups import excess
from jaxreg.penalties.penalty import Penalty, single
from jaxreg.penalties.settings import Setting, setting
from jaxreg.penalties.term import Arrays, JointConstraint


def l1_ball(radius: Setting, *, where: Where = None) -> Penalty:
    """The constraint `Σ|w| ≤ radius`. Its projection is a soft threshold, and gives exact zeros.

    >>> print(jaxreg.l1_ball(2.0).prox(jnp.array([3.0, -2.0, 0.5]), 1.0))
    [ 1.5 -0.5  0. ]
    """
    return single(L1Ball(setting("radius", radius, limit)), where)


def l2_ball(radius: Setting, *, where: Where = None) -> Penalty:
    """The constraint `√(Σw²) ≤ radius`.

    >>> print(jaxreg.l2_ball(2.5).prox(jnp.array([3.0, 4.0]), 1.0))
    [1.5 2. ]
    """
    return single(L2Ball(setting("radius", radius, limit)), where)


class L2Ball(JointConstraint):
    radius: Any
    name = "l2_ball"

    def violation(self, blocks: Arrays) -> jax.Array:
        return excess(norm(blocks, None), self.radius)

    def projection(self, blocks: Arrays, steps: Arrays) -> Arrays:
        return within_norms(blocks, steps, None, self.radius, None)


class L1Ball(JointConstraint):
    radius: Any
    name = "l1_ball"

    def violation(self, blocks: Arrays) -> jax.Array:
        return excess(sums(([jnp.abs(w)] for w in blocks), None)[0], self.radius)

    def projection(self, blocks: Arrays, steps: Arrays) -> Arrays:
        """`step·max(|w|/step - θ, 0)` with the sign of w, for the θ that spends the radius.

        θ is held as a float and a correction: alone it could not cut 1e20 down to 0.5.
        """
        radius = jnp.minimum(self.radius, jnp.finfo(self.radius.dtype).max)
        level = _level(*jax.lax.stop_gradient((blocks, steps, radius)))
        surplus, rate = _surplus(level, blocks, steps, radius)
        is_inside = (level == 0) & (surplus <= 0)
        correction = jnp.where(is_inside, 0, surplus) / rate

        def shrink(w: jax.Array, step: jax.Array) -> jax.Array:
            height = jnp.abs(w) / step - level
            is_cut = (height < 0) | (height - correction <= 0)
            shrunk = jnp.where(is_cut, 0, jnp.sign(w) * step * (height - correction))
            return jnp.where(is_inside, w, shrunk)

        return list(map(shrink, blocks, steps))


def _level(blocks: Arrays, steps: Arrays, radius: jax.Array) -> jax.Array:
    """θ, by Newton's method from below (Michelot's iteration), which needs no sort.

    The norm is convex and piecewise linear in θ, so each step drops entries or is the last.
    """
    tolerance = 8 * jnp.finfo(radius.dtype).eps * radius

    def capping_each_at(budget: Any) -> jax.Array:
        pairs = zip(blocks, steps, strict=True)
        return largest(((jnp.abs(w) - budget) / step for w, step in pairs), None, 0)

    def improve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        level = state[1]
        surplus, rate = _surplus(level, blocks, steps, radius)
        higher = jnp.clip(level + surplus / rate, jnp.nextafter(level, jnp.inf), top)
        return level, jnp.where(surplus > tolerance, higher, level)

    # No single entry may be left with more than the radius.
    top, start = capping_each_at(0), capping_each_at(radius)
    return jax.lax.while_loop(lambda s: s[1] > s[0], improve, (-1 - start, start))[1]


def _surplus(level: Any, blocks: Arrays, steps: Arrays, radius: Any) -> tuple[jax.Array, jax.Array]:
    """By how much the norm at θ = `level` exceeds the radius, and how fast it falls with θ."""

    def parts(w: jax.Array, step: jax.Array) -> Arrays:
        height = jnp.abs(w) / step - level
        return [jnp.where(height < 0, 0, x) for x in (step * height, step)]

    size, rate = sums(map(parts, blocks, steps), None)
    return size - radius, rate
