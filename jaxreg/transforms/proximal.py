"""The mechanism behind every `prox_*` optimizer: one step size for the gradient and the prox.

An optimizer only has the fixed points of loss + penalty if the prox uses the step that the
optimizer really takes, coordinate by coordinate. So a method reports its move in parts, and
this module takes both the gradient step and the prox from them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.arguments import nonnegative
from jaxreg._core.dtypes import cast_like, wide_dtype, widen
from jaxreg._core.leaves import Leaves, Mask, pick, put
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.types import Number, PyTree
from jaxreg.penalties.binding import Binding
from jaxreg.penalties.penalty import Penalty, require_prox
from jaxreg.penalties.settings import Setting
from jaxreg.transforms.injection import injectable
from jaxreg.transforms.landing import rounded, toward
from jaxreg.transforms.requirements import bound_for_prox, required_params

Moments = dict[str, jax.Array]


class ProximalState(NamedTuple):
    """Steps taken, and each moment by name, as a tree like the parameters in at least float32."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]


class Leaf(NamedTuple):
    """What a method knows of one leaf at step t = 1, 2, ..., all in at least float32.

    `slope` is the size of the penalty's own gradient, and 0 for a leaf that it does not select.
    """

    param: jax.Array
    gradient: jax.Array
    moments: Moments
    t: jax.Array
    slope: jax.Array


class Move(NamedTuple):
    """Without a penalty the update is `-learning_rate·direction/scale`.

    If the gradient never changed, `direction` would be `gain` times that gradient.
    """

    direction: jax.Array
    moments: Moments
    scale: jax.Array | None = None
    gain: Number = 1.0


@dataclasses.dataclass(frozen=True)
class Method:
    """A diagonal optimizer: the first value of each of its moments, and its move on one leaf."""

    name: str
    moments: Mapping[str, Number]
    advance: Callable[[Leaf], Move]


@injectable
def proximal(
    method: Method,
    learning_rate: Setting,
    penalty: Penalty,
    *,
    weight_decay: Setting | None = None,
    decay_where: Where = None,
) -> optax.GradientTransformationExtraArgs:
    """`method`, followed by the prox of `penalty` under the method's own step.

    `weight_decay` subtracts `learning_rate·weight_decay·w` from the leaves in `decay_where`
    before the prox, as in `optax.adamw`.

    >>> plain = jaxreg.Method("plain", {}, lambda leaf: jaxreg.Move(leaf.gradient, {}))
    >>> optimizer, w = jaxreg.proximal(plain, 0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> print(w + optimizer.update(jnp.zeros(2), optimizer.init(w), w)[0])
    [1.5 0. ]
    """
    require_prox(penalty)
    if weight_decay is None and decay_where is not None:
        raise ValueError("decay_where picks the leaves for weight_decay, which is not given")
    rate_at, decayed = _by_step("learning_rate", learning_rate), as_selection(decay_where)
    decay_at = None if weight_decay is None else _by_step("weight_decay", weight_decay)

    def init(params: PyTree) -> ProximalState:
        leaves = Leaves.of(params)
        bound_for_prox(penalty.at(0), leaves), decayed.mask(leaves)  # What is wrong fails now.

        def filled(first: Number) -> PyTree:
            arrays = [jnp.full_like(w, first, wide_dtype(w)) for w in leaves.pick(leaves.trainable)]
            return leaves.only(leaves.trainable, arrays)

        moments = {name: filled(first) for name, first in method.moments.items()}
        return ProximalState(jnp.zeros((), jnp.int32), moments)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, ProximalState]:
        leaves = required_params(method.name, params)
        if set(state.moments) != set(method.moments):
            raise ValueError(
                f"this {method.name} keeps the moments {list(method.moments)}, but the state has "
                f"{list(state.moments)}; make the state with this optimizer's init"
            )
        count = jnp.asarray(optax.safe_increment(state.count))
        decay = decay_at and decay_at(state.count)
        gradients = leaves.aligned(updates, "updates")
        moments = {name: leaves.aligned(tree, "state") for name, tree in state.moments.items()}
        trained = leaves.trainable
        new_updates, new_moments = step(
            bound_for_prox(penalty.at(state.count), leaves),
            trained,
            leaves.pick(trained),
            pick(gradients, trained),
            {name: pick(values, trained) for name, values in moments.items()},
            count,
            rate_at(state.count),
            [decay if chosen else None for chosen in pick(decayed.mask(leaves), trained)],
        )
        rest = [
            None if g is None or own else jnp.zeros_like(w)
            for g, w, own in zip(gradients, leaves.values, trained, strict=True)
        ]
        trees = {
            name: Leaves.of(tree).replace(trained, new_moments[name])
            for name, tree in state.moments.items()
        }
        updates = Leaves.of(updates).treedef.unflatten(put(rest, trained, new_updates))
        return updates, ProximalState(count, trees)

    # Jitted, so that leaves of one shape are traced once and an eager call compiles no loop anew.
    advance = jax.jit(method.advance, inline=True)
    step = jax.jit(functools.partial(_step, advance), static_argnums=1, inline=True)
    return optax.GradientTransformationExtraArgs(init, update)


def _step(
    advance: Callable[[Leaf], Move],
    binding: Binding,
    trained: Mask,
    params: list[jax.Array],
    gradients: list[Any],
    moments: dict[str, list[Any]],
    count: jax.Array,
    rate: jax.Array,
    decays: list[Any],
) -> tuple[list[Any], dict[str, list[Any]]]:
    """The updates and moments of the trainable leaves. One whose gradient is `None` stays put."""
    ws, chosen = list(map(widen, params)), pick(binding.selected, trained)
    slopes = put([cast_like(0, w) for w in ws], chosen, binding.slopes(pick(ws, chosen)))
    moves = []
    for i, (w, gradient) in enumerate(zip(ws, gradients, strict=True)):
        own = {name: values[i] for name, values in moments.items()}
        if gradient is None:
            moves.append(Move(jnp.zeros_like(w), own, gain=0.0))
        else:
            moves.append(
                advance(Leaf(w, cast_like(gradient, w), own, cast_like(count, w), slopes[i]))
            )

    rates = _rates(binding, chosen, params, moves, slopes, count, rate)
    updates = [
        -own * move.direction - (0 if a is None or g is None else cast_like(rate * a, w) * w)
        for own, move, a, g, w in zip(rates, moves, decays, gradients, ws, strict=True)
    ]
    steps = [own * cast_like(move.gain, own) for own, move in zip(rates, moves, strict=True)]
    starts, moving = pick(ws, chosen), pick(updates, chosen)
    moved = list(map(jnp.add, starts, moving))
    targets = binding.prox(moved, pick(steps, chosen))
    updates = put(updates, chosen, list(map(toward, starts, moving, moved, targets)))
    terms = put([[]] * len(ws), chosen, binding.by_leaf(starts))
    return [
        None if gradient is None else rounded(param, update, count, own)
        for gradient, param, update, own in zip(gradients, params, updates, terms, strict=True)
    ], {name: [move.moments[name] for move in moves] for name in moments}


def _rates(
    binding: Binding,
    chosen: list[bool],
    params: list[jax.Array],
    moves: list[Move],
    slopes: list[jax.Array],
    count: jax.Array,
    rate: jax.Array,
) -> list[jax.Array]:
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
    scales = put(scales, chosen, binding.scales(pick(scales, chosen)))
    outside = put([False] * len(moves), chosen, binding.outside(pick(params, chosen)))
    return [
        cast_like(
            rate if waits is False else jnp.where(waits & (count == 1), 0 * rate, rate), scale
        )
        / scale
        for waits, scale in zip(outside, scales, strict=True)
    ]


def _by_step(name: str, value: Setting) -> Callable[[jax.Array], Number]:
    if callable(value):
        return lambda count: nonnegative(name, value(count))
    number = nonnegative(name, value)
    return lambda count: number
