"""Exact solves on the non-zero coefficients, for a lane on which descent is slow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linear.curvature import solve_among
from jaxreg.linear.optimality import Lanes

_LENGTHS = (1, 0.5, 0.25, 0.1, 0.03, 0)
_MOST_REFINEMENTS = 3


class _State(NamedTuple):
    w: jax.Array
    signs: jax.Array
    steps: jax.Array
    refinements: jax.Array
    is_open: jax.Array


def finish(lane: Lanes, w: jax.Array, is_open: jax.Array, tol: jax.Array) -> jax.Array:
    """An active-set method: drop features until the signs hold, then let in all that want to.

    Each step lowers the objective or drops a feature, so it cannot cycle.
    """

    def step(state: _State) -> _State:
        w, signs = state.w, state.signs
        slope = lane.pull(w) - lane.l2 * w - lane.l1 * signs
        direction = solve_among(lane.curvature, signs != 0, lane.l2, slope)
        direction = jnp.where(jnp.isfinite(direction), direction, 0)
        crossings = jnp.where((direction * signs < 0) & (lane.l1 > 0), -w / direction, jnp.inf)
        first = jnp.min(crossings, initial=1)
        lengths = jnp.maximum(jnp.array(_LENGTHS, w.dtype), first)[:, None]
        moves = jnp.where(crossings <= lengths, -w, lengths * direction)
        changes = moves * ((lane.curvature.times(moves) + lane.l2 * moves) / 2 - slope)
        best = jnp.argmin(jnp.sum(changes, 1))
        w, signs = w + moves[best], jnp.where(crossings <= lengths[best], 0, signs)
        pull = lane.pull(w)
        enters = (first == 1) & (signs == 0) & (jnp.abs(pull) > lane.l1)
        signs = jnp.where(enters, jnp.sign(pull), signs)
        refinements = jnp.where(jnp.all(signs == state.signs), state.refinements + 1, 0)
        return _State(w, signs, state.steps + 1, refinements, lane.is_open(w, pull, tol))

    def goes_on(state: _State) -> jax.Array:
        return state.is_open & (state.refinements < _MOST_REFINEMENTS) & (state.steps < 50 + len(w))

    first = _State(w, jnp.sign(w), jnp.int32(0), jnp.int32(0), is_open)
    return jax.lax.while_loop(goes_on, step, first).w
