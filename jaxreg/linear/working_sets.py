"""Solving lanes on the few features that matter, and checking the answer on all of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linear.acceleration import Descent, descend
from jaxreg.linear.curvature import largest_eigenvalue, leading, put, take
from jaxreg.linear.newton import finish
from jaxreg.linear.optimality import Lanes
from jaxreg.penalties.norms import soft_threshold

# Each size is compiled, so there are few.
_SIZES = (128, 256, 1024, 4096, 16384)
# From a poor start, the L1 penalty comes down to its value by this factor in each round.
_EASING = 4
_MOST_ROUNDS, _MOST_IDLE_ROUNDS = 200, 3
LANES = 5


class _State(NamedTuple):
    w: jax.Array
    pull: jax.Array
    boost: jax.Array
    is_open: jax.Array
    rounds: jax.Array
    idle_rounds: jax.Array


def solve_lanes(
    lanes: Lanes, start: jax.Array, pull: jax.Array, tol: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The solutions and their pulls. The `pull` at the start may be a guess."""
    features = start.shape[1]
    is_empty = jnp.all(jnp.abs(lanes.products) <= lanes.bound(), 1, keepdims=True)
    excess = jnp.max(jnp.where(lanes.l1 > 0, jnp.abs(pull) / lanes.bound(), 0), 1, keepdims=True)

    def ranking(state: _State) -> tuple[jax.Array, jax.Array]:
        """A score for each feature, and how many features the next round should have."""
        is_used = jnp.any(state.w != 0, 0)
        scores = jnp.max(jnp.abs(state.pull) / (state.boost * lanes.bound()), 0)
        used, wanting = jnp.sum(is_used), jnp.sum(~is_used & (scores > 1))
        return jnp.where(is_used, jnp.inf, scores), used + jnp.minimum(wanting, used // 4 + 16)

    def one_round(size: int, state: _State) -> _State:
        boosted = lanes._replace(l1=lanes.l1 * state.boost)
        if size == features:
            w, is_outside = _solve(boosted, state.w, tol), jnp.array(False)
        else:
            chosen = leading(ranking(state)[0], size)
            w = put(_solve(boosted.among(chosen), take(state.w, chosen, 1), tol), chosen, features)
            is_outside = ~put(jnp.ones(size, bool), chosen, features)
        w = jnp.where(is_empty, 0, w)
        pull, is_boosted = lanes.pull(w), jnp.any(state.boost > 1)
        has_news = is_boosted | jnp.any(is_outside & (jnp.abs(pull) > lanes.bound()))
        is_open = is_boosted | jnp.any(lanes.is_open(w, pull, tol))
        boost, idle_rounds = jnp.maximum(state.boost / _EASING, 1), state.idle_rounds + ~has_news
        return _State(w, pull, boost, is_open, state.rounds + 1, idle_rounds)

    def goes_on(size: int, state: _State) -> jax.Array:
        has_time = (state.rounds < _MOST_ROUNDS) & (state.idle_rounds < _MOST_IDLE_ROUNDS)
        return state.is_open & has_time & (size == features or ranking(state)[1] <= size)

    boost = jnp.fmax(excess / _EASING, 1)
    state = _State(start, pull, boost, jnp.array(True), jnp.int32(0), jnp.int32(0))
    # One loop after another, since under vmap a switch would run every size in every round.
    for size in [*(size for size in _SIZES if size <= features // 2), features]:
        stage = (functools.partial(each, size) for each in (goes_on, one_round))
        state = jax.lax.while_loop(next(stage), next(stage), state)
    return state.w, state.pull


def _solve(lanes: Lanes, start: jax.Array, tol: jax.Array) -> jax.Array:
    """Descend until that has cost as much as exact solves would, and then turn to those."""
    count, size = start.shape
    tol = 0.95 * tol  # The check on all features rounds differently.
    metric = lanes.scales**2
    rate = 1 / (largest_eigenvalue(lanes.curvature, lanes.scales, 12) * metric)

    def step(w: jax.Array) -> jax.Array:
        return soft_threshold(w + rate * lanes.pull(w), rate * lanes.l1) / (1 + rate * lanes.l2)

    def goes_on(state: Descent) -> jax.Array:
        left = jnp.sum(lanes.is_open(state.point, lanes.pull(state.point), tol))
        return state.steps < min(size, 1024) * jnp.minimum(1, LANES * left / count)

    w = descend(step, metric, start, goes_on).point
    pull = lanes.pull(w)

    def one(row: tuple[jax.Array, ...]) -> jax.Array:
        return finish(Lanes(lanes.curvature, lanes.scales, *row[:4]), *row[4:], tol)  # type: ignore[call-arg]

    return jax.lax.map(one, (*lanes[2:], w, lanes.is_open(w, pull, tol)))
