"""One step of a proximal optimizer, with one step size for the gradient and the prox."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core.dtypes import cast_like, widen
from jaxreg._core.leaves import Mask, pick, put
from jaxreg._core.packing import by_itself, map_stacked
from jaxreg.penalties.binding import Binding
from jaxreg.penalties.term import Arrays
from jaxreg.transforms.landing import rounded, toward
from jaxreg.transforms.method import Leaf, Moments, Move

# With fewer leaves, elementwise work compiles soon enough without the copies that stacking takes.
_MOST_UNSTACKED = 64
# From this many weights on, the temporaries of all leaves together would be fresh pages each time.
_LEAST_IN_TURN = 2**22

Result = tuple[jax.Array | None, Moments]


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
    step = functools.partial(_step, advance, count, rate)
    decays = [decay if chosen else None for chosen in decayed]
    if len(held) <= _MOST_UNSTACKED and all(term.is_elementwise for term in binding.terms):
        return step(binding, held, decays)

    joined = binding.joined()
    free = [not flag for flag in joined]
    is_large = sum(leaf.param.size for leaf in pick(held, free)) >= _LEAST_IN_TURN

    def one(param: jax.Array, own: Binding, leaf: Held, decay: Any) -> Result:
        def work() -> Result:
            return step(own, [leaf], [decay])[0]

        searches = not all(term.is_elementwise for term in own.terms)
        return (
            by_itself(work, (leaf.gradient, leaf.moments))
            if is_large and searches and sum(free) > 1
            else work()
        )

    alone = map_stacked(
        one,
        [leaf.param for leaf in pick(held, free)],
        [binding.on([i]) for i in pick(range(len(held)), free)],
        pick(held, free),
        pick(decays, free),
    )
    shared = binding.on(pick(range(len(held)), joined))
    together = step(shared, pick(held, joined), pick(decays, joined))
    return put(put(held, free, alone), joined, together)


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
        else _advance(advance, Leaf(w, cast_like(gradient, w), moments, cast_like(count, w), slope))
        for w, (_, gradient, moments), slope in zip(ws, held, slopes, strict=True)
    ]
    rates = _rates(binding, [leaf.param for leaf in held], moves, slopes, count, rate)
    updates = [-own * move.direction for own, move in zip(rates, moves, strict=True)]
    for i, decay in enumerate(decays):
        if decay is not None and held[i].gradient is not None:
            updates[i] -= cast_like(rate * decay, ws[i]) * ws[i]

    steps = [own * cast_like(move.gain, own) for own, move in zip(rates, moves, strict=True)]
    moving = pick(updates, chosen)
    moved = list(map(jnp.add, starts, moving))
    targets = binding.prox(moved, pick(steps, chosen))
    updates = put(updates, chosen, list(map(toward, starts, moving, moved, targets)))
    terms = put([[]] * len(ws), chosen, binding.by_leaf(starts))
    return [
        (None if leaf.gradient is None else rounded(leaf.param, update, count, own), move.moments)
        for leaf, update, own, move in zip(held, updates, terms, moves, strict=True)
    ]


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
