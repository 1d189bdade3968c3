"""What a cross-entropy needs of each row of logits: two passes, and one for the gradient."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core.chunks import chunk_size
from jaxreg._core.dtypes import cast_like, widen
from jaxreg._core.reductions import fold_of, sums
from jaxreg._core.sharding import is_spread
from jaxreg.losses.labels import is_allowed

_CACHED_ENTRIES, _QUICK_FOLDS = 2**20, range(10, 21)


class Rows(NamedTuple):
    """Columns with an entry for each row. Sums run over the allowed classes.

    With `d = logits - top`, `log_total` is `log Σ exp(d)` and `depth` is `Σ weight·d`.
    """

    top: jax.Array
    log_total: jax.Array
    depth: jax.Array
    weight: jax.Array
    allowed: jax.Array


@jax.custom_jvp
def summarize_rows(logits: jax.Array, weights: jax.Array, is_ignored: jax.Array) -> Rows:
    """`weights` has the rank of `logits`. An ignored row may hold anything, and counts as ones."""
    rows, classes = math.prod(logits.shape[:-1]), logits.shape[-1]
    size = chunk_size(rows, _CACHED_ENTRIES // classes) if rows else 0
    # For an awkward number of classes, such as GPT-2's, plain sums in the cache beat `sums`.
    is_awkward = fold_of(classes) not in _QUICK_FOLDS and 0 < size < rows and not rows % size
    if is_awkward and jax.default_backend() == "cpu" and not is_spread(logits):
        stack = logits.reshape(-1, size, classes)
        found = jax.lax.map(lambda x: _summary(x, weights.reshape(1, -1), _plain_sums), stack)
        found = jax.tree.map(lambda x: x.reshape(*logits.shape[:-1], 1), found)
    else:
        found = _summary(logits, weights, lambda terms: sums([terms], (logits.ndim - 1,)))
    return jax.tree.map(lambda x: jnp.where(is_ignored, 1, x), found)


@summarize_rows.defjvp
def _summarize_rows_jvp(primals: Any, tangents: Any) -> tuple[Rows, Rows]:
    (logits, weights, is_ignored), (change, weight_change, _) = primals, tangents
    found = summarize_rows(*primals)
    counts = is_allowed(logits) & ~is_ignored
    depths = jnp.where(counts, widen(logits) - found.top, 0)

    def total(terms: jax.Array) -> jax.Array:
        return jnp.where(counts, terms, 0).sum(-1, keepdims=True)

    still = jnp.zeros_like(found.top)
    log_total = total(jnp.exp(depths - found.log_total) * widen(change))
    depth = total(weights * widen(change) + depths * weight_change)
    return found, Rows(still, log_total, depth, total(weight_change), still)


@jax.custom_jvp
def at_labels(logits: jax.Array, index: jax.Array) -> jax.Array:
    return _selected(logits, index) if is_spread(logits) else jnp.take_along_axis(logits, index, -1)


@at_labels.defjvp
def _at_labels_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return at_labels(*primals), _selected(tangents[0], primals[1])


def _selected(x: jax.Array, index: jax.Array) -> jax.Array:
    """Unlike a gather, this fuses with the rest of a gradient, and works on sharded classes."""
    is_label = jax.lax.broadcasted_iota(index.dtype, x.shape, x.ndim - 1) == index
    return jnp.where(is_label, x, 0).sum(-1, keepdims=True)


def _summary(logits: jax.Array, weights: jax.Array, add_up: Any) -> Rows:
    top, counts = widen(logits.max(-1, keepdims=True)), is_allowed(logits)
    depths = widen(logits) - top
    terms = [jnp.exp(depths), jnp.where(counts, weights * depths, 0), cast_like(counts, top)]
    if weights.size > 1:
        terms.append(jnp.where(counts, weights, 0))
    total, depth, allowed, *weight = add_up(terms)
    return Rows(top, jnp.log(total), depth, weight[0] if weight else weights * allowed, allowed)


def _plain_sums(terms: list[jax.Array]) -> list[jax.Array]:
    return [x.sum(-1, keepdims=True) for x in terms]
