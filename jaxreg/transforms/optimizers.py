"""Optimizers that minimize loss + penalty and reach its exact zeros.

Leave the penalty out of the loss. All take the `weight_decay` and `decay_where` of `proximal`.
"""

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.arguments import decay_rate, nonnegative
from jaxreg._core.dtypes import cast_like, root
from jaxreg._core.selection import Where
from jaxreg._core.types import Number
from jaxreg.penalties import Penalty
from jaxreg.penalties.settings import Setting
from jaxreg.transforms.injection import injectable
from jaxreg.transforms.method import Leaf, Method, Move
from jaxreg.transforms.proximal import proximal

# A weight at zero averages its gradient until the noise has this variance, in squared slopes,
# but never over more than a fraction of the steps so far.
_RESTING_VARIANCE, _RESTING_SPAN = 0.025, 0.2


@injectable
def prox_sgd(
    learning_rate: Setting,
    penalty: Penalty,
    *,
    momentum: Number = 0.0,
    nesterov: bool = False,
    weight_decay: Setting | None = None,
    decay_where: Where = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd`, then the penalty's prox with the step `learning_rate·gain`.

    After t steps momentum has multiplied a steady gradient by
    `gain = (1 - momentumᵗ)/(1 - momentum)`. Nesterov's is one step further on.

    >>> optimizer, w = jaxreg.prox_sgd(0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(w), w)
    >>> print(optax.apply_updates(w, updates))
    [1.5 0. ]
    """
    # Decided by type, as an array may be concrete in `init` and traced in `update`.
    is_plain = isinstance(momentum, int | float) and momentum == 0
    momentum = decay_rate("momentum", momentum)

    def advance(leaf: Leaf) -> Move:
        if is_plain:
            return Move(leaf.gradient, {})
        decay = cast_like(momentum, leaf.t)
        trace = leaf.gradient + decay * leaf.moments["trace"]
        direction, t = (leaf.gradient + decay * trace, leaf.t + 1) if nesterov else (trace, leaf.t)
        return Move(direction, {"trace": trace}, gain=(1 - decay**t) / (1 - decay))

    method = Method("prox_sgd", {} if is_plain else {"trace": 0}, advance)
    return proximal(
        method, learning_rate, penalty, weight_decay=weight_decay, decay_where=decay_where
    )


@injectable
def prox_adam(
    learning_rate: Setting,
    penalty: Penalty,
    *,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    nesterov: bool = False,
    weight_decay: Setting | None = None,
    decay_where: Where = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`, then the penalty's prox with the step `learning_rate/(√v̂ + eps)`.

    A weight that the penalty holds at zero averages its gradient for longer than `b1` says, so
    that minibatch noise does not knock it off. The fixed points stay those of loss + penalty.

    >>> optimizer, w = jaxreg.prox_adam(0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(w), w)
    >>> print(optax.apply_updates(w, updates))
    [1.5 0. ]
    """
    b1, b2, eps = decay_rate("b1", b1), decay_rate("b2", b2), nonnegative("eps", eps)

    def advance(leaf: Leaf) -> Move:
        gradient, t = leaf.gradient, leaf.t
        # Used as a factor, since XLA would store a quotient.
        unbiasing = 1 / (1 - cast_like(b2, t) ** t)
        noise = jnp.mean(leaf.moments["nu"]) * unbiasing
        share = _share(leaf, noise, cast_like(1 - b1, t))
        # Never 0, but XLA must see that the mean comes first, or it copies the old moment.
        nu_share = jnp.where(noise < 0, 0, cast_like(1 - b2, t))
        nu = _average(leaf.moments["nu"], gradient * gradient, nu_share)
        mu = _average(leaf.moments["mu"], gradient, share)
        filled, next_filled = (1 - cast_like(b1, t) ** steps for steps in (t, t + 1))
        move = Move(mu * (1 / filled), {"mu": mu, "nu": nu}, root(nu * unbiasing) + cast_like(eps, t))
        if not nesterov:
            return move
        direction = _average(mu / next_filled, gradient / filled, share)
        return move._replace(
            direction=direction, gain=_average(filled / next_filled, 1 / filled, share)
        )

    method = Method("prox_adam", {"mu": 0, "nu": 0}, advance)
    return proximal(
        method, learning_rate, penalty, weight_decay=weight_decay, decay_where=decay_where
    )


@injectable
def prox_rmsprop(
    learning_rate: Setting,
    penalty: Penalty,
    *,
    decay: Number = 0.9,
    eps: Number = 1e-8,
    weight_decay: Setting | None = None,
    decay_where: Where = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.rmsprop`, then the penalty's prox with the step `learning_rate/√(v + eps)`.

    >>> optimizer, w = jaxreg.prox_rmsprop(0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> print(w + optimizer.update(jnp.zeros(2), optimizer.init(w), w)[0])
    [1.5 0. ]
    """
    decay, eps = decay_rate("decay", decay), nonnegative("eps", eps)

    def advance(leaf: Leaf) -> Move:
        nu = _average(leaf.moments["nu"], jnp.square(leaf.gradient), cast_like(1 - decay, leaf.t))
        return Move(leaf.gradient, {"nu": nu}, root(nu + cast_like(eps, nu)))

    method = Method("prox_rmsprop", {"nu": 0}, advance)
    return proximal(
        method, learning_rate, penalty, weight_decay=weight_decay, decay_where=decay_where
    )


@injectable
def prox_adagrad(
    learning_rate: Setting,
    penalty: Penalty,
    *,
    initial_accumulator_value: Number = 0.1,
    eps: Number = 1e-7,
    weight_decay: Setting | None = None,
    decay_where: Where = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adagrad`, then the penalty's prox with the step `learning_rate/√(Σg² + eps)`.

    >>> optimizer, w = jaxreg.prox_adagrad(0.5, jaxreg.l1(1.0)), jnp.array([2.0, 0.25])
    >>> print(w + optimizer.update(jnp.zeros(2), optimizer.init(w), w)[0])
    [1.5 0. ]
    """
    first = nonnegative("initial_accumulator_value", initial_accumulator_value)
    eps = nonnegative("eps", eps)

    def advance(leaf: Leaf) -> Move:
        squares = leaf.moments["sum_of_squares"] + jnp.square(leaf.gradient)
        return Move(
            leaf.gradient, {"sum_of_squares": squares}, root(squares + cast_like(eps, squares))
        )

    method = Method("prox_adagrad", {"sum_of_squares": first}, advance)
    return proximal(
        method, learning_rate, penalty, weight_decay=weight_decay, decay_where=decay_where
    )


def _average(old: jax.Array, new: jax.Array, share: jax.Array) -> jax.Array:
    return share * new + (1 - share) * old


def _share(leaf: Leaf, noise: jax.Array, usual: jax.Array) -> jax.Array:
    """The newest gradient's weight in the first moment, which keeps half that share of `noise`.

    It must not depend on that gradient, or skewed noise would move the fixed points.
    """
    needed = 2 * _RESTING_VARIANCE * jnp.square(leaf.slope)
    is_noisy = (needed > 0) & (needed < usual * noise)
    quiet = jnp.clip(needed / jnp.where(is_noisy, noise, 1), 1 / (_RESTING_SPAN * leaf.t), usual)
    return jnp.where(leaf.param == 0, jnp.where(is_noisy, quiet, usual), usual)
