"""Optimizers that minimize loss + penalty and reach its exact zeros."""

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.arguments import decay_rate, nonnegative
from jaxreg._core.dtypes import cast_like
from jaxreg._core.types import Number
from jaxreg.penalties import Penalty
from jaxreg.transforms.proximal import Method, Moments, Move, proximal


def prox_sgd(
    learning_rate: Number | optax.Schedule, penalty: Penalty, *, momentum: Number = 0.0
) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd`, then the penalty's prox with the step `learning_rate·gain`.

    After t steps momentum has multiplied a steady gradient by
    `gain = (1 - momentumᵗ)/(1 - momentum)`. Leave the penalty out of the loss.

    >>> optimizer, w = jaxreg.prox_sgd(0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(w), w)
    >>> print(optax.apply_updates(w, updates))
    [1.5 0. ]
    """
    # Decided by type, as an array may be concrete in `init` and traced in `update`.
    is_plain = isinstance(momentum, int | float) and momentum == 0
    momentum = decay_rate("momentum", momentum)

    def plain(gradient: jax.Array, moments: Moments, t: jax.Array, slope: jax.Array) -> Move:
        return Move(gradient, cast_like(1, t), moments)

    def heavy_ball(gradient: jax.Array, moments: Moments, t: jax.Array, slope: jax.Array) -> Move:
        decay = cast_like(momentum, t)
        trace = gradient + decay * moments["trace"]
        gain = (1 - decay**t) / (1 - decay)
        return Move(trace / gain, gain, {"trace": trace})

    moments, advance = ((), plain) if is_plain else (("trace",), heavy_ball)
    return proximal(Method("prox_sgd", moments, advance), learning_rate, penalty)


def prox_adam(
    learning_rate: Number | optax.Schedule,
    penalty: Penalty,
    *,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`, then the penalty's prox with the step `learning_rate/(√v̂ + eps)`.

    The denominator is floored at the size of the penalty's own gradient. A weight that has had
    no gradient yet then shrinks by at most `learning_rate` per step instead of vanishing at
    once, and the fixed points stay those of loss + penalty. Leave the penalty out of the loss.

    >>> optimizer, w = jaxreg.prox_adam(0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(w), w)
    >>> print(optax.apply_updates(w, updates))
    [1.5 0. ]
    """
    b1, b2, eps = decay_rate("b1", b1), decay_rate("b2", b2), nonnegative("eps", eps)

    def advance(gradient: jax.Array, moments: Moments, t: jax.Array, slope: jax.Array) -> Move:
        mu, mean = _average(moments["mu"], gradient, b1, t)
        nu, mean_square = _average(moments["nu"], gradient * gradient, b2, t)
        denominator = jnp.maximum(_root(mean_square) + cast_like(eps, t), slope)
        return Move(mean, 1 / denominator, {"mu": mu, "nu": nu})

    return proximal(Method("prox_adam", ("mu", "nu"), advance), learning_rate, penalty)


def _average(
    moment: jax.Array, new: jax.Array, decay: Number, t: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """An exponential moving average, as stored and with its bias corrected."""
    moment = cast_like(1 - decay, t) * new + cast_like(decay, t) * moment
    return moment, moment / (1 - cast_like(decay, t) ** t)


def _root(x: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is finite, so that training can be differentiated."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
