"""Many leaves as a few arrays, so that a search over them compiles a few loops and not hundreds."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.sharding import device_count, explicit_sharding

# Copying a larger leaf costs more than it saves, and a larger pack falls out of the cache.
_LARGEST_MEMBER = 2**19
_LARGEST_PACK = 2**22


def map_stacked(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """`list(map(function, *columns))`, with one `vmap` for the rows that have the same types."""
    rows = list(zip(*columns, strict=True))
    results: dict[int, Any] = {}
    for members in _packs(columns[0], [tuple(map(jax.typeof, row)) for row in rows]):
        if len(members) == 1:
            results[members[0]] = function(*rows[members[0]])
        else:
            stacks = (jnp.stack([column[i] for i in members]) for column in columns)
            results.update(zip(members, jnp.unstack(jax.vmap(function)(*stacks)), strict=True))
    return [results[i] for i in range(len(rows))]


class Blocks:
    """Leaves whose shapes do not matter: the small ones are joined into vectors."""

    def __init__(self, leaves: Sequence[jax.Array]) -> None:
        self._leaves = leaves
        self._dtype = np.result_type(*(leaf.dtype for leaf in leaves))
        self._packs = _packs(leaves, [None] * len(leaves))

    def join(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Blocks of one dtype, from arrays that broadcast to the leaves."""

        def block(members: list[int]) -> jax.Array:
            if len(members) == 1:
                return arrays[members[0]]
            parts = [jnp.broadcast_to(arrays[i], self._leaves[i].shape).ravel() for i in members]
            return jnp.concatenate([part.astype(self._dtype) for part in parts])

        return [block(members).astype(self._dtype) for members in self._packs]

    def split(self, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        """The inverse of `join`."""
        parts: dict[int, jax.Array] = {}
        for members, block in zip(self._packs, blocks, strict=True):
            sizes = [self._leaves[i].size for i in members]
            pieces = jax.lax.split(block, sizes) if len(members) > 1 else [block]
            parts.update(zip(members, pieces, strict=True))
        return [parts[i].reshape(x.shape).astype(x.dtype) for i, x in enumerate(self._leaves)]


def _packs(leaves: Sequence[jax.Array], kinds: Sequence[Hashable]) -> list[list[int]]:
    """The positions of the leaves that go together. Packing a sharded leaf would move it."""
    packs: dict[Hashable, list[int]] = collections.defaultdict(list)
    filled: dict[Hashable, int] = collections.defaultdict(int)
    for i, (leaf, kind) in enumerate(zip(leaves, kinds, strict=True)):
        size = math.prod(leaf.shape)
        if size > _LARGEST_MEMBER or explicit_sharding(leaf) or device_count([leaf]) > 1:
            packs[i].append(i)
        else:
            packs[kind, filled[kind] // _LARGEST_PACK].append(i)
            filled[kind] += size
    return list(packs.values())
