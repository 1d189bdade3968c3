"""Minibatches: consecutive stretches of an endless run of shuffled epochs.

A batch may straddle two epochs, so none is short and no example is dropped or seen twice in
one epoch.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core.keys import Stream, numbered, sampler
from jaxreg._core.sharding import take_rows
from jaxreg._core.types import PyTree

# Two neighbours stay neighbours through one round with probability 1/2.
_ROUNDS = 20


class Position(NamedTuple):
    """Where the next batch starts."""

    epoch: jax.Array
    offset: jax.Array


@dataclasses.dataclass(frozen=True)
class Batches:
    data: PyTree
    examples: int
    size: int
    source: Stream
    resample: jax.Array | None = None  # The row of `data` that stands for each example.

    def take(self, at: Position) -> tuple[PyTree, Position]:
        """The batch at a position, and the position of the next one."""
        if self.size == self.examples:
            batch = self.data if self.resample is None else take_rows(self.data, self.resample)
            return batch, at._replace(epoch=at.epoch + 1)
        # One place past the batch, which is where the next one starts.
        passed, offsets = jnp.divmod(
            at.offset + jnp.arange(self.size + 1, dtype="int32"), self.examples
        )
        rows = self._shuffled(at.epoch, passed[:-1], offsets[:-1])
        batch = take_rows(self.data, rows if self.resample is None else self.resample[rows])
        return batch, Position(at.epoch + passed[-1], offsets[-1])

    def _shuffled(self, epoch: jax.Array, passed: jax.Array, offsets: jax.Array) -> jax.Array:
        """The rows at `offsets` of a random permutation for epoch `epoch + passed`.

        A swap-or-not shuffle: each round pairs the rows up, and a coin decides whether a pair
        swaps. It costs only the batch's size, where sorting a large data set for each epoch
        would take far longer than training a small model on it.
        """

        def draw(epoch: jax.Array) -> jax.Array:
            return jax.random.bits(sampler(numbered(self.source, epoch)), (_ROUNDS, 3), "uint32")

        def swap_or_not(rows: jax.Array, words: jax.Array) -> tuple[jax.Array, None]:
            pivot, factor, shift = jnp.where(passed == 0, words[0, :, None], words[1, :, None])
            partners = (pivot % examples + examples - rows) % examples
            coins = (factor * jnp.maximum(rows, partners) + shift) >> 31
            return jnp.where(coins == 1, partners, rows), None

        examples = jnp.uint32(self.examples)
        words = jax.vmap(draw, out_axes=1)(jnp.stack([epoch, epoch + 1]))
        return jax.lax.scan(swap_or_not, offsets.astype(jnp.uint32), words)[0]
