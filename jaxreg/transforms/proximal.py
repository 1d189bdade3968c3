"""The mechanism behind every `prox_*` optimizer: one step size for the gradient and the prox.

An optimizer only has the fixed points of loss + penalty if the prox uses the step that the
optimizer really takes, coordinate by coordinate. So a method reports its move as a gradient
estimate and a gain, and this module takes both the gradient step and the prox with that gain.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.arguments import nonnegative
from jaxreg._core.dtypes import cast_like, wide_dtype, widen
from jaxreg._core.leaves import Leaves
from jaxreg._core.types import Number, PyTree
from jaxreg.penalties.penalty import Penalty, require_penalty
from jaxreg.penalties.terms import Term, prox_of_sum
from jaxreg.transforms.requirements import required_params

Moments = dict[str, jax.Array]


class ProximalState(NamedTuple):
    """Steps taken, and each moment by name, as a tree like the parameters in at least float32."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]


class Move(NamedTuple):
    """Without a penalty the update would be `-learning_rate·gain·gradient`."""

    gradient: jax.Array
    gain: jax.Array
    moments: Moments


@dataclasses.dataclass(frozen=True)
class Method:
    """A diagonal optimizer, on one leaf.

    `advance(gradient, moments, t, slope)` gets the step number t = 1, 2, ... and the size of
    the penalty's own gradient.
    """

    name: str
    moments: tuple[str, ...]
    advance: Callable[[jax.Array, Moments, jax.Array, jax.Array], Move]


def proximal(
    method: Method, learning_rate: Number | optax.Schedule, penalty: Penalty
) -> optax.GradientTransformationExtraArgs:
    """`method`, followed by the prox of `penalty` under the method's own step."""
    require_penalty(penalty)
    if not callable(learning_rate):
        learning_rate = nonnegative("learning_rate", learning_rate)

    def init(params: PyTree) -> ProximalState:
        leaves = Leaves.of(params)
        penalty.terms_by_leaf(leaves)  # A bad selection fails now.

        def zeros() -> PyTree:
            arrays = [jnp.zeros_like(w, wide_dtype(w)) for w in leaves.pick(leaves.trainable)]
            return leaves.only(leaves.trainable, arrays)

        return ProximalState(jnp.zeros((), jnp.int32), {name: zeros() for name in method.moments})

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, ProximalState]:
        leaves = required_params(method.name, params)
        if set(state.moments) != set(method.moments):
            raise ValueError(
                f"this {method.name} keeps the moments {list(method.moments)}, but the state has "
                f"{list(state.moments)}; make the state with this optimizer's init"
            )
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        rate = nonnegative("learning_rate", rate)
        count = jnp.asarray(optax.safe_increment(state.count))
        gradients = leaves.aligned(updates, "updates")
        moments = {name: leaves.aligned(tree, "state") for name, tree in state.moments.items()}

        for i, terms in enumerate(penalty.terms_by_leaf(leaves)):
            w, own = leaves.values[i], {name: moments[name][i] for name in moments}
            if gradients[i] is None:
                continue
            if not leaves.trainable[i]:
                gradients[i] = jnp.zeros_like(w)
                continue
            gradients[i], own = _step(method, terms, w, gradients[i], own, count, rate)
            for name in moments:
                moments[name][i] = own[name]

        trees = {name: _rebuild(state.moments[name], moments[name]) for name in moments}
        return _rebuild(updates, gradients), ProximalState(count, trees)

    return optax.GradientTransformationExtraArgs(init, update)


def _step(
    method: Method,
    terms: list[Term],
    param: jax.Array,
    gradient: jax.Array,
    moments: Moments,
    count: jax.Array,
    rate: Number,
) -> tuple[jax.Array, Moments]:
    w = widen(param)
    slope = sum((term.slope(w) for term in terms), cast_like(0, w))
    move = method.advance(cast_like(gradient, w), moments, cast_like(count, w), slope)
    step = cast_like(rate, w) * move.gain
    update = -step * move.gradient
    if terms:
        moved = w + update
        shrunk = prox_of_sum(terms, moved, step)
        # -w makes a zero exact after apply_updates; `shrunk - w` would round small updates away.
        update = jnp.where(shrunk == 0, -w, update + (shrunk - moved))
    return cast_like(update, param), move.moments


def _rebuild(like: PyTree, values: list[Any]) -> PyTree:
    return Leaves.of(like).treedef.unflatten(values)
