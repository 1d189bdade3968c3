"""Mapping over many items in bounded memory."""

from collections.abc import Callable

import jax

from jaxreg._core.types import PyTree


def map_in_chunks(function: Callable[[PyTree], PyTree], items: PyTree, limit: int) -> PyTree:
    """`vmap`, over at most `limit` items at a time. The gradient's memory is bounded too."""
    length = len(jax.tree.leaves(items)[0])
    if limit >= length:
        return jax.vmap(function)(items)
    limit = max(limit, 1)
    # A remainder would be compiled separately, so prefer a size that leaves none.
    size = next((size for size in range(limit, limit // 2, -1) if length % size == 0), limit)
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), items, batch_size=size)
