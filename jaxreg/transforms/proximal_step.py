"""One step of a proximal optimizer, with one step size for the gradient and the prox."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._backend.fusion import with_siblings
from jaxreg._backend.platform import is_cpu
from jaxreg._backend.recomputation import without_large_temporaries
from jaxreg._core.dtypes import cast_like, widen
from jaxreg._core.leaves import Mask, pick, put
from jaxreg._core.packing import map_stacked
from jaxreg.penalties.binding import Binding
from jaxreg.penalties.term import Arrays, JointConstraint, Term
from jaxreg.transforms.landing import rounded, toward
from jaxreg.transforms.method import Leaf, Moments, Move

# Stacking leaves shortens compilation, and costs copies. For elementwise work it pays only from
# this many leaves on, and never on an accelerator, where each copy is a kernel.
_MOST_UNSTACKED = 64

type Result = tuple[jax.Array | None, Moments]


class Held(NamedTuple):
    """A trainable leaf as the caller holds it. One whose gradient is `None` stays put."""

    param: jax.Array
    gradient: jax.Array | None
    moments: Moments


@functools.partial(jax.jit, static_argnums=3, inline=True)
def proximal_step(
    advance: Callable[[Leaf], Move],
    binding: Binding,
    held: list[Held],
    decayed: Mask,
    count: jax.Array,
    rate: jax.Array,
    decay: jax.Array | None,
) -> list[Result]:
    """The update and the moments of each leaf. `advance` must be a pytree."""

    def step(binding: Binding, held: list[Held], decays: list[Any]) -> list[Result]:
        if all(term.is_elementwise for term in binding.terms):
            return _step(advance, count, rate, binding, held, decays)
        return without_large_temporaries(_step, advance, count, rate, binding, held, decays)

    decays = [decay if chosen else None for chosen in decayed]
    positions = range(len(held))
    own = [binding.on([i]) for i in positions]
    stacks_all = len(held) > _MOST_UNSTACKED and is_cpu()
    stacked = [
        not is_joined and (stacks_all or not all(term.is_elementwise for term in each.terms))
        for is_joined, each in zip(binding.joined(), own, strict=True)
    ]
    rest = [not flag for flag in stacked]
    in_stacks = map_stacked(
        lambda _, binding, leaf, decay: step(binding, [leaf], [decay])[0],
        *(pick(column, stacked) for column in ([x.param for x in held], own, held, decays)),
    )
    together = step(binding.on(pick(positions, rest)), pick(held, rest), pick(decays, rest))
    return put(put(held, stacked, in_stacks), rest, together)


def _step(
    advance: Callable[[Leaf], Move],
    count: jax.Array,
    rate: jax.Array,
    binding: Binding,
    held: list[Held],
    decays: list[Any],
) -> list[Result]:
    ws, chosen = [widen(leaf.param) for leaf in held], binding.selected
    starts = pick(ws, chosen)
    slopes = put([cast_like(0, w) for w in ws], chosen, binding.slopes(starts))
    moves = [
        Move(jnp.zeros_like(w), moments, gain=0.0)
        if gradient is None
        else _advance(
            advance,
            Leaf(w, with_siblings(cast_like(gradient, w)), moments, cast_like(count, w), slope),
        )
        for w, (_, gradient, moments), slope in zip(ws, held, slopes, strict=True)
    ]
    rates = _rates(binding, [leaf.param for leaf in held], moves, slopes, count, rate)
    terms = put([[]] * len(ws), chosen, binding.by_leaf(starts))
    updates = [-own * move.direction for own, move in zip(rates, moves, strict=True)]
    for i, decay in enumerate(decays):
        if decay is not None and held[i].gradient is not None:
            updates[i] -= cast_like(rate * decay, ws[i]) * ws[i]

    steps = [own * cast_like(move.gain, own) for own, move in zip(rates, moves, strict=True)]
    moving, own_terms = pick(updates, chosen), pick(terms, chosen)
    moved = list(map(jnp.add, starts, moving))
    # A warm start may scale all of a constraint's leaves, which a frozen one would not follow.
    is_warm = all(leaf.gradient is not None for leaf in pick(held, chosen))
    warm_starts = [_warm_start(*pair, count) for pair in zip(starts, own_terms, strict=True)]
    targets = binding.prox(moved, pick(steps, chosen), warm_starts if is_warm else None)
    updates = put(updates, chosen, list(map(_update, own_terms, starts, moving, moved, targets)))
    return [
        (None if leaf.gradient is None else rounded(leaf.param, update, count, own), move.moments)
        for leaf, update, own, move in zip(held, updates, terms, moves, strict=True)
    ]


def _warm_start(w: jax.Array, terms: list[Term], count: jax.Array) -> jax.Array:
    """The first weights may lie far outside a norm constraint, and are then only scaled down."""
    return jnp.where(count > 1, w, 0) if any(term.rescales for term in terms) else w


def _update(
    terms: list[Term], w: jax.Array, update: jax.Array, moved: jax.Array, target: jax.Array
) -> jax.Array:
    # To keep the unrounded update until a search over all the leaves ends would double its memory.
    is_joint = any(isinstance(term, JointConstraint) for term in terms)
    return target - w if is_joint else toward(w, update, moved, target)


# Jitted, so that leaves of one shape are traced once.
@functools.partial(jax.jit, inline=True)
def _advance(advance: Callable[[Leaf], Move], leaf: Leaf) -> Move:
    return advance(leaf)


def _rates(
    binding: Binding,
    params: Arrays,
    moves: list[Move],
    slopes: Arrays,
    count: jax.Array,
    rate: jax.Array,
) -> Arrays:
    """`rate/scale` for each leaf. Any positive scale keeps the fixed points, so take a safe one.

    A weight that has had no gradient yet has a scale near 0, and its prox would wipe it. So the
    scale is at least the penalty's slope, and a start outside a constraint is only projected.
    """
    if all(move.scale is None for move in moves):
        return [cast_like(rate, slope) for slope in slopes]
    scales = [
        jnp.maximum(1 if move.scale is None else move.scale, slope) + jnp.zeros_like(move.direction)
        for move, slope in zip(moves, slopes, strict=True)
    ]
    chosen = binding.selected
    scales = put(scales, chosen, binding.scales(pick(scales, chosen)))
    outside = put([False] * len(moves), chosen, binding.outside(pick(params, chosen)))
    return [
        cast_like(rate if waits is False else rate * jnp.where(waits & (count == 1), 0, 1), x) / x
        for waits, x in zip(outside, scales, strict=True)
    ]
