"""Using an ensemble: its prediction, its out-of-bag score and its members' errors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import checked, taint
from jaxreg._core.chunks import lanes_for
from jaxreg._core.compiled import Packed, compiled
from jaxreg._core.data import as_arrays, as_pair, example_count
from jaxreg._core.display import show
from jaxreg._core.dtypes import cast_like
from jaxreg._core.moments import moments
from jaxreg._core.types import ApplyFn, Number, PyTree
from jaxreg.jacobian.losses import Loss, errors, example_losses
from jaxreg.losses.labels import as_probabilities
from jaxreg.noise.averaging import Prediction, as_averaged, average, is_binary, require_floats
from jaxreg.training.bootstrap import Ensemble
from jaxreg.training.divergence import any_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class OutOfBag:
    """Each training row, predicted by the members that never saw it.

    Attributes:
        score: The mean of the metric over the covered rows; NaN if there are none.
        predictions: The members' mean prediction; NaN for a row that is not covered.
        voters: How many members left each row out.
    """

    score: jax.Array
    predictions: PyTree
    voters: jax.Array

    @property
    def covered(self) -> jax.Array:
        """The rows that some member left out. The others do not count in the score."""
        return self.voters > 0

    def __repr__(self) -> str:
        covered = f"{show(self.covered.sum(-1))} of {self.voters.shape[-1]} rows"
        return f"OutOfBag(score={show(self.score)}, covered={covered})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class EnsembleErrors:
    """Moments about zero of the errors `e = ŷ - y`, summed over outputs and averaged over rows.

    Attributes:
        variance: v, the mean of `e²` over the members.
        covariance: c, the mean of `eᵢ·eⱼ` over pairs of different members.
    """

    variance: jax.Array
    covariance: jax.Array

    def expected(self, size: Number) -> jax.Array:
        """The mean squared error of the average of `size` such members: `v/k + (k - 1)c/k`."""
        return self.covariance + (self.variance - self.covariance) / cast_like(size, self.variance)

    def __repr__(self) -> str:
        return f"EnsembleErrors(variance={show(self.variance)}, covariance={show(self.covariance)})"


def ensemble_prediction(
    apply_fn: ApplyFn, ensemble: Ensemble | PyTree, inputs: PyTree, *, logits: bool = False
) -> Prediction:
    """The mean and spread of the members' outputs or, with `logits=True`, of their probabilities.

    `ensemble` is a result of `bagging`, or any parameters that are stacked on axis 0.

    >>> print(jaxreg.ensemble_prediction(lambda w, x: w * x, [1.0, 3.0], [1.0, 10.0]).mean)
    [ 2. 20.]
    """
    return _predict(apply_fn, stacked_params(ensemble), as_arrays(inputs, "inputs"), logits)


def out_of_bag(
    apply_fn: ApplyFn,
    ensemble: Ensemble,
    inputs: PyTree,
    targets: PyTree,
    *,
    metric: Loss | None = None,
    logits: bool = False,
) -> OutOfBag:
    """Score a bagged ensemble on its own training data, each row by the members that left it out.

    `metric(predictions, targets)` gives a value for each example, and is the squared error by
    default. With `logits=True` the predictions are mean probabilities, and the default is the
    accuracy.
    """
    if not isinstance(ensemble, Ensemble):
        raise ValueError("out_of_bag needs the result of jaxreg.bagging, which knows the samples")
    (inputs, targets), rows = as_pair((inputs, targets), "the data")
    if rows != ensemble.counts.shape[-1]:
        raise ValueError(
            f"out_of_bag needs the {ensemble.counts.shape[-1]} rows that the ensemble was trained "
            f"on, in their order; got {rows}"
        )
    metric = _accuracy if metric is None and logits else metric
    found = _out_of_bag(apply_fn, ensemble.params, ensemble.counts, inputs, targets, metric, logits)
    if metric is _accuracy:
        _like(found.predictions, targets)  # Only out here can a bad label raise.
    return found


def ensemble_errors(
    apply_fn: ApplyFn,
    ensemble: Ensemble | PyTree,
    inputs: PyTree,
    targets: PyTree,
    *,
    logits: bool = False,
) -> EnsembleErrors:
    """The variance and covariance of the members' errors, which say what averaging can gain.

    With `logits=True` the errors are those of the probabilities, and targets may be class numbers.

    >>> print(jaxreg.ensemble_errors(lambda w, x: w * x, [1.0, 3.0], [1.0], [0.0]))
    EnsembleErrors(variance=5, covariance=3)
    """
    (inputs, targets), _ = as_pair((inputs, targets), "the data")
    found, types = _errors(apply_fn, stacked_params(ensemble, fewest=2), inputs, targets, logits)
    if logits:
        jax.tree.map(_like, types, targets)  # Only out here can a bad label raise.
    return found


def stacked_params(ensemble: Ensemble | PyTree, fewest: int = 1) -> PyTree:
    params = ensemble.params if isinstance(ensemble, Ensemble) else as_arrays(ensemble, "ensemble")
    members = example_count(Packed.of(params).arrays, "stacked parameters (not a list of members)")
    if members < fewest:
        raise ValueError(f"this needs an ensemble of at least {fewest} members, got {members}")
    return params


class Members:
    """The members on a batch, by number. Their predictions are what an ensemble averages."""

    def __init__(self, apply_fn: ApplyFn, params: PyTree, inputs: PyTree, logits: bool) -> None:
        stack = Packed.of(params)

        def outputs(number: jax.Array) -> PyTree:
            own = stack.unpack([jnp.asarray(x)[number] for x in stack.arrays])
            return require_floats(apply_fn(own, inputs))

        self.outputs, self.logits = jax.jit(outputs), logits
        self.rows, self.number = example_count(inputs, "inputs"), len(stack.arrays[0])
        self.lanes = lanes_for(lambda: self.outputs(jnp.int32(0)))

    def predictions(self, number: jax.Array) -> PyTree:
        return as_averaged(self.outputs(number), self.logits)

    def errors(self, predictions: PyTree, targets: PyTree) -> jax.Array:
        wanted = jax.tree.map(_like, predictions, targets) if self.logits else targets
        return errors(predictions, wanted, self.rows)

    def error_moments(self, targets: PyTree) -> EnsembleErrors:
        def errors_of(number: jax.Array) -> jax.Array:
            return self.errors(self.predictions(number), targets)

        found = moments(errors_of, self.number, self.lanes)
        squared_bias = mean_square(found.mean)
        return EnsembleErrors(
            squared_bias + mean_square(found.spread), squared_bias - mean_square(found.stderr)
        )


def mean_square(errors: jax.Array) -> jax.Array:
    return jnp.sum(errors**2) / len(errors)


@compiled
def _predict(apply_fn: ApplyFn, params: PyTree, inputs: PyTree, logits: bool) -> Prediction:
    members = Members(apply_fn, params, inputs, logits)
    return average(members.outputs, members.number, members.lanes, logits=logits)


@compiled
def _errors(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree, targets: PyTree, logits: bool
) -> tuple[EnsembleErrors, PyTree]:
    members = Members(apply_fn, params, inputs, logits)
    return members.error_moments(targets), jax.eval_shape(members.outputs, jnp.int32(0))


@compiled
def _out_of_bag(
    apply_fn: ApplyFn,
    params: PyTree,
    counts: jax.Array,
    inputs: PyTree,
    targets: PyTree,
    metric: Loss | None,
    logits: bool,
) -> OutOfBag:
    members, voters = Members(apply_fn, params, inputs, logits), jnp.sum(counts == 0, 0)

    def by_row(column: jax.Array, x: jax.Array) -> jax.Array:
        return column.reshape(-1, *[1] * (x.ndim - 1))

    def vote(number: jax.Array) -> PyTree:
        predicted = members.predictions(number)
        return jax.tree.map(lambda x: jnp.where(by_row(counts[number] == 0, x), x, 0), predicted)

    def mean(x: jax.Array) -> jax.Array:
        return x * members.number / cast_like(by_row(jnp.maximum(voters, 1), x), x)

    means = jax.tree.map(mean, moments(vote, members.number, members.lanes).mean)
    values, covered = example_losses(metric, means, targets, members.rows), voters > 0
    # The class with the highest probability would hide a member that diverged.
    is_broken = any_of(jnp.isnan, means)
    score = jnp.where(is_broken, jnp.nan, values.mean(where=covered))
    flagged = jax.tree.map(lambda x: jnp.where(by_row(covered, x), x, jnp.nan), means)
    return OutOfBag(score, flagged, voters)


def _like(probabilities: Any, targets: Any) -> jax.Array:
    """Targets as probabilities."""
    if is_binary(probabilities):
        return checked("binary labels", targets, "in [0, 1]", lambda x: (x >= 0) & (x <= 1))
    is_soft = targets.shape == probabilities.shape
    return targets if is_soft else as_probabilities(targets, probabilities.shape[-1])


def _accuracy(probabilities: jax.Array, targets: jax.Array) -> jax.Array:
    wanted = _like(probabilities, targets).reshape(probabilities.shape)
    if is_binary(probabilities):
        hits = (probabilities > 0.5) == (wanted > 0.5)
    else:
        hits = probabilities.argmax(-1) == wanted.argmax(-1)
    share = cast_like(hits, probabilities).reshape(len(hits), -1).mean(1)
    return taint(share, cast_like(wanted.sum(), share))
