"""Does weight noise equal the Jacobian penalty on this model?"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import count, nonnegative
from jaxreg._core.compiled import compiled
from jaxreg._core.data import join_rows
from jaxreg._core.dtypes import cast_like, is_array, is_float, widen
from jaxreg._core.keys import Stream, named, stream
from jaxreg._core.leaves import Leaves, Mask
from jaxreg._core.program import Program
from jaxreg._core.selection import Where
from jaxreg._core.types import ApplyFn, Key, Number, PyTree
from jaxreg.checks import monte_carlo
from jaxreg.checks.objective import GivenLoss, SquaredError, objective
from jaxreg.checks.report import WeightNoiseReport
from jaxreg.jacobian.engine import Jacobian
from jaxreg.jacobian.losses import Loss
from jaxreg.jacobian.quantities import Quantity
from jaxreg.noise.draws import paths_of, standard_normal

_ROUNDING_SAMPLES = 8


def weight_noise(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    targets: PyTree,
    variance: Number,
    *,
    key: Key,
    loss: Loss | None = None,
    samples: int = 1024,
    where: Where = None,
    tolerance: Number = 0.05,
) -> WeightNoiseReport:
    """Measure `E L(w + ε) - L(w)` for ε ~ N(0, variance), and compare it with the penalty.

    The penalty is `(variance/2)·E tr(Jᵀ ∇²ℓ J)`, which for the squared error is
    `variance·E‖∇_W ŷ‖²`. Print the result for the verdict and its reason.

    Args:
        apply_fn: A deterministic `apply_fn(params, inputs)`, batched on axis 0.
        params: The parameters to measure at.
        inputs: The examples.
        targets: What `loss` compares the outputs with.
        variance: The variance of the noise on each selected weight.
        key: Decides the draws.
        loss: `loss(outputs, targets)` for each example, as in Optax; further axes are summed.
            By default `(ŷ - y)²`.
        samples: The number of draws of ε. Each is used as the pair ±ε.
        where: The leaves that get noise.
        tolerance: The relative difference that still counts as equal.

    >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    >>> report = jaxreg.checks.weight_noise(lambda w, x: x @ w, jnp.ones(2), x, [0, 1], 0.1, key=0)
    >>> print(report.holds, f"{report.noise_gap:.3f} {report.penalty:.3f}")
    True 1.500 1.500
    """
    given = Quantity.of("gauss-newton", apply_fn, params, inputs, where, loss, targets)
    return _measure(
        apply_fn,
        loss,
        (given.params, given.inputs, given.targets),
        given.selected,
        nonnegative("variance", variance),
        nonnegative("tolerance", tolerance),
        stream(key, "weight noise check"),
        count("samples", samples, monte_carlo.FEWEST_SAMPLES),
    )


@compiled
@jax.default_matmul_precision("highest")  # The default on GPU and TPU would drown the gap.
def _measure(
    apply_fn: ApplyFn,
    loss: Loss | None,
    arrays: PyTree,
    selected: Mask,
    variance: Number,
    tolerance: Number,
    source: Stream,
    samples: int,
) -> WeightNoiseReport:
    # Small noise would be rounded away in 16 bits.
    params, inputs, targets = jax.tree.map(
        lambda x: widen(x) if is_array(x) and is_float(x) else x, arrays
    )
    jacobian = Jacobian(apply_fn, params, inputs, selected)
    task = objective(loss, apply_fn(params, inputs), targets, jacobian.batch)
    variance, tolerance = cast_like(variance, task.base), cast_like(tolerance, task.base)
    penalty = variance / 2 * cast_like(task.gauss_newton_trace(jacobian).mean(), variance)

    def predict(params: PyTree) -> jax.Array:
        return join_rows(jax.tree.leaves(apply_fn(params, inputs)), jacobian.batch)

    leaves = Leaves.of(params)
    footprint = jacobian.whole.footprint() + sum(w.size for w in leaves.pick(leaves.trainable))
    pair = _antithetic_pair(predict, task, leaves, selected, variance)
    draws = monte_carlo.draw(pair, source, samples, footprint)
    jitter = _rounding_jitter(predict, task, leaves, _coarsest_epsilon(jacobian.whole))
    jitters = monte_carlo.draw(jitter, named(source, "rounding"), _ROUNDING_SAMPLES, footprint)
    base_error = jnp.hypot(monte_carlo.root_mean_square(jitters), task.base_error)
    rounding = jnp.hypot(base_error, draws[:, 2].mean())

    # Without noise the gap is exactly 0, whatever rounding does.
    draws, rounding = (jnp.where(variance == 0, 0, x) for x in (draws, rounding))
    excess, residual = monte_carlo.estimate(draws[:, 0]), monte_carlo.estimate(draws[:, 1])
    gap = monte_carlo.Estimate(penalty + excess.mean, jnp.hypot(excess.stderr, rounding))
    holds, fails = monte_carlo.verdict(gap, samples, penalty, tolerance)
    return WeightNoiseReport(
        noise_gap=gap.mean,
        stderr=gap.stderr,
        penalty=penalty,
        residual=residual.mean,
        residual_stderr=residual.stderr,
        rounding=rounding,
        holds=holds,
        fails=fails,
        variance=variance,
        tolerance=tolerance,
        samples=samples,
    )


def _antithetic_pair(
    predict: Callable[[PyTree], jax.Array],
    task: SquaredError | GivenLoss,
    leaves: Leaves,
    selected: Mask,
    variance: jax.Array,
) -> Callable[[Stream], jax.Array]:
    """A function that makes one draw of (gap - penalty, residual, gap lost to rounding).

    Using ±ε cancels ∇L·ε. Subtracting ½(Jε)ᵀ∇²ℓ(Jε), whose mean is the penalty, removes most
    of the variance that is left.
    """
    weights = leaves.pick(selected)
    # Jε as the transpose of the pullback, since models with a custom_vjp have no forward mode.
    _, pullback = jax.vjp(lambda new: predict(leaves.replace(selected, new)), weights)
    _, pushforward = jax.vjp(pullback, task.base)

    def sample(source: Stream) -> jax.Array:
        unit = standard_normal(source, weights, paths_of(leaves, selected))
        noise = [cast_like(jnp.sqrt(variance), z) * z for z in unit]
        plus, minus = (
            predict(leaves.replace(selected, jax.tree.map(combine, weights, noise)))
            for combine in (jnp.add, jnp.subtract)
        )
        (linear,) = pushforward((noise,))
        control = jnp.sum(linear * task.curvature(linear), axis=1) / 2
        excess = (task.change(plus) + task.change(minus)) / 2 - control
        shift = ((plus - task.base) + (minus - task.base)) / 2
        residual = jnp.sum(task.slope * shift, axis=1)
        swing = jnp.abs(jnp.sum(task.slope * linear, axis=1)) + jnp.abs(control)
        lost = jnp.where(swing < task.resolution, jnp.abs(control), 0)
        return jnp.stack([excess.mean(), residual.mean(), lost.mean()])

    return sample


def _rounding_jitter(
    predict: Callable[[PyTree], jax.Array],
    task: SquaredError | GivenLoss,
    leaves: Leaves,
    epsilon: float,
) -> Callable[[Stream], jax.Array]:
    """A function that makes one draw of how far rounding may have moved L(w).

    All samples subtract the same L(w), so its error does not show in their spread. A computed
    loss is about the exact loss of weights and outputs that are off in their last bit, so
    moving them by that much shows the error's size.
    """
    weights = leaves.pick(leaves.trainable)

    def sample(source: Stream) -> jax.Array:
        paths = (*paths_of(leaves, leaves.trainable), ("", "outputs"))
        *factors, last = (
            1 + epsilon * z for z in standard_normal(source, [*weights, task.base], paths)
        )
        moved = leaves.replace(leaves.trainable, jax.tree.map(jnp.multiply, weights, factors))
        change = task.change(predict(moved) * last)
        # The rows' errors may be independent, or alike if rows repeat.
        return jnp.hypot(monte_carlo.root_mean_square(change) / len(change) ** 0.5, change.mean())

    return sample


def _coarsest_epsilon(program: Program) -> float:
    """The spacing of the narrowest floats in the model, which may cast down inside."""
    values = [*program.outputs, *(value for op, _ in program.all_ops() for value in op.outputs)]
    return max(float(jnp.finfo(value.aval.dtype).eps) for value in values if is_float(value.aval))
