"""Minibatches: consecutive stretches of an endless run of shuffled epochs.

A batch may straddle two epochs, so none is short and no example is dropped or seen twice in
one epoch.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core.keys import Stream, numbered, sampler
from jaxreg._core.sharding import explicit_sharding
from jaxreg._core.types import PyTree


class Position(NamedTuple):
    """Where the next batch starts."""

    epoch: jax.Array
    offset: jax.Array


class Order(NamedTuple):
    """The shuffled rows of `epoch` and of the one after it."""

    epoch: jax.Array
    rows: jax.Array


@dataclasses.dataclass(frozen=True)
class Batches:
    data: PyTree
    examples: int
    size: int
    source: Stream

    def unshuffled(self) -> Order | None:
        if self.size == self.examples:
            return None
        return Order(jnp.array(-1, jnp.int32), jnp.zeros(2 * self.examples, jnp.int32))

    def take(self, at: Position, order: Order | None) -> tuple[PyTree, Position, Order | None]:
        """The batch at a position, and the position and order for the next one."""
        if order is None:
            return self.data, at._replace(epoch=at.epoch + 1), None
        known = order.rows
        rows = jax.lax.cond(order.epoch == at.epoch, lambda _: known, self._shuffle, at.epoch)
        chosen = jax.lax.dynamic_slice_in_dim(rows, at.offset, self.size)
        batch = jax.tree.map(
            lambda x: x.at[chosen].get(mode="promise_in_bounds", out_sharding=explicit_sharding(x)),
            self.data,
        )
        passed, offset = jnp.divmod(at.offset + self.size, self.examples)
        return batch, Position(at.epoch + passed, offset), Order(at.epoch, rows)

    def _shuffle(self, epoch: jax.Array) -> jax.Array:
        def permutation(epoch: jax.Array) -> jax.Array:
            # jax.random.permutation sorts more than once, and takes far longer to compile.
            ranks = jax.random.bits(
                sampler(numbered(self.source, epoch)), (self.examples,), "uint32"
            )
            return jnp.argsort(ranks).astype(jnp.int32)

        return jax.vmap(permutation)(jnp.stack([epoch, epoch + 1])).ravel()
