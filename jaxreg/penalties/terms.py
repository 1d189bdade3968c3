"""The formulas of each kind of penalty, on one leaf of at least float32."""

import abc
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import taint
from jaxreg._core.dtypes import cast_like
from jaxreg._core.types import Number


@dataclasses.dataclass(frozen=True)
class Term(abc.ABC):
    """One summand of a penalty."""

    strength: Number

    def __init_subclass__(cls) -> None:
        # Not register_dataclass: it lets the structures of different classes compare equal, so
        # that jit now and then runs one term's program for another.
        jax.tree_util.register_pytree_node(
            cls, lambda term: ((term.strength,), cls), lambda kind, leaves: kind(*leaves)
        )

    @abc.abstractmethod
    def value(self, w: jax.Array) -> jax.Array:
        """The term, summed over the leaf."""

    @abc.abstractmethod
    def prox(self, w: jax.Array, step: jax.Array) -> jax.Array:
        """argmin_v Σ (v - w)² / (2·step) + value(v)."""

    @abc.abstractmethod
    def slope(self, w: jax.Array) -> jax.Array:
        """The size of the term's largest subgradient, per coordinate."""


class L1(Term):
    def value(self, w: jax.Array) -> jax.Array:
        return cast_like(self.strength, w) * jnp.sum(_absolute(w))

    def prox(self, w: jax.Array, step: jax.Array) -> jax.Array:
        threshold = step * cast_like(self.strength, w)
        shrunk = jnp.where(jnp.abs(w) < threshold, 0, w - jnp.sign(w) * threshold)
        return taint(shrunk, threshold)

    def slope(self, w: jax.Array) -> jax.Array:
        return cast_like(self.strength, w)


class L2(Term):
    def value(self, w: jax.Array) -> jax.Array:
        return cast_like(self.strength, w) / 2 * jnp.sum(w * w)

    def prox(self, w: jax.Array, step: jax.Array) -> jax.Array:
        return w / (1 + step * cast_like(self.strength, w))

    def slope(self, w: jax.Array) -> jax.Array:
        return cast_like(self.strength, w) * jnp.abs(w)


@jax.custom_jvp
def _absolute(w: jax.Array) -> jax.Array:
    return jnp.abs(w)


# jnp.abs has gradient 1 at zero, which would push every zero weight the same way.
_absolute.defjvps(lambda tangent, _, w: jnp.sign(w) * tangent)


def prox_of_sum(terms: Sequence[Term], w: jax.Array, step: jax.Array) -> jax.Array:
    """The exact prox of several terms on one leaf.

    An L2 term merges with the prox's own quadratic, which shrinks the point and the step alike.
    What is left are soft thresholds, and those add up when applied in turn.
    """
    for term in terms:
        if isinstance(term, L2):
            w, step = term.prox(w, step), term.prox(step, step)
    for term in terms:
        if not isinstance(term, L2):
            w = term.prox(w, step)
    return w
