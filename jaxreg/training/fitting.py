"""`fit`: its arguments, and the state that training starts from."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.arguments import above, count, nonnegative, nonnegative_entries, sign_of_mode
from jaxreg._core.compiled import Packed, compiled
from jaxreg._core.data import as_arrays, as_pair, example_count
from jaxreg._core.keys import as_key, salted, stream
from jaxreg._core.leaves import Leaves
from jaxreg._core.selection import as_selection
from jaxreg._core.tables import require_one_order
from jaxreg._core.targets import match_targets
from jaxreg._core.types import Key, LossFn, MetricFn, Mode, Number, PyTree
from jaxreg.training.batches import Batches, Position
from jaxreg.training.divergence import announce
from jaxreg.training.extras import as_scalars
from jaxreg.training.loop import Trainer, train, train_and_validate
from jaxreg.training.results import FitResult, FitState
from jaxreg.training.stopping import EarlyStopping


def fit(
    loss_fn: LossFn,
    params: PyTree | FitState,
    optimizer: optax.GradientTransformation,
    data: tuple[PyTree, PyTree],
    *,
    key: Key,
    steps: int,
    batch_size: int | None = None,
    validation: tuple[PyTree, PyTree] | None = None,
    metric_fn: MetricFn | None = None,
    mode: Mode = "min",
    eval_every: int | None = None,
    patience: Number | None = None,
    min_delta: Number | None = None,
    monitor: str | None = None,
    sample_weight: Any = None,
) -> FitResult:
    """Train for `steps` steps in one compiled loop, which works under `jit`, `vmap` and `grad`.

    Args:
        loss_fn: `loss_fn(params, batch, key) -> scalar`, with a new key at each step. It may
            return `(loss, extras)`: a dict of scalars for the history and, as `"state"`, new values
            for the running statistics in `params`.
        params: The initial parameters, or the `.state` of an earlier result to go on from.
        optimizer: An Optax transformation without a line search. Its `update` also gets
            `inputs=` (those of the batch) and `value=` (the loss).
        data: `(inputs, targets)`, each a tree of arrays with one row per example.
        key: Decides the order of the examples and the keys for `loss_fn`.
        steps: The number of updates.
        batch_size: Rows per step, from epochs shuffled without replacement. By default, all.
        validation: `(inputs, targets)` to evaluate `metric_fn` on.
        metric_fn: `metric_fn(params, batch) -> scalar`, or a dict of scalars. Keep regularizers
            out of it.
        mode: Whether a lower (`"min"`) or a higher (`"max"`) metric is better.
        eval_every: Steps between evaluations; one epoch by default. The last step always has one.
        patience: Stop after this many evaluations without a better metric.
        min_delta: A metric is better only if it beats the best by more than this.
        monitor: Which entry of `metric_fn`'s dict decides the best.
        sample_weight: A weight for each row of `data`. `loss_fn` then returns each example's loss.

    >>> def loss(w, batch, key):
    ...     return jnp.mean((w * batch[0] - batch[1]) ** 2)
    >>> result = jaxreg.fit(loss, 0.0, optax.sgd(0.1), ([1, 2], [3, 6]), key=0, steps=50)
    >>> print(f"{result.params:.3f}", result.diverged)
    3.000 False
    """
    require_one_order((data, sample_weight))
    require_one_order((data, validation), ["columns"])
    data, examples = as_pair(data, "data")
    size = rows_per_step(batch_size, examples)
    if validation is None:
        needy: dict[str, Any] = {
            "metric_fn": metric_fn,
            "eval_every": eval_every,
            "patience": patience,
            "min_delta": min_delta,
            "monitor": monitor,
        }
        if given := [name for name, value in needy.items() if value is not None]:
            raise ValueError(f"{given[0]} needs validation=(inputs, targets)")
    elif metric_fn is None:
        raise ValueError(
            "validation needs metric_fn(params, batch): a training loss that holds a "
            "regularizer would favour strength 0"
        )
    else:
        validation, _ = as_pair(validation, "validation")
    return fit_checked(
        loss_fn,
        params if isinstance(params, FitState) else as_params(params),
        optimizer,
        data,
        as_key(key),
        steps=count("steps", steps, 0),
        batch_size=size,
        validation=validation,
        metric_fn=metric_fn,
        sign=sign_of_mode(mode),
        eval_every=-(-examples // size) if eval_every is None else count("eval_every", eval_every),
        patience=None if patience is None else nonnegative("patience", patience),
        min_delta=nonnegative("min_delta", 0 if min_delta is None else min_delta),
        monitor=monitor,
        shares=None if sample_weight is None else _shares(sample_weight, examples),
    )


def _shares(sample_weight: Any, examples: int) -> jax.Array:
    """Scaled to a mean of 1 over all the data, so that a batch's weighted loss is unbiased."""
    weights = nonnegative_entries("sample_weight", sample_weight, examples)
    return weights / above("the mean of sample_weight", weights.mean(), 0)


def _named(metrics: Any, monitor: str | None) -> dict[str, jax.Array]:
    """What `metric_fn` returned, by its names in the history."""
    if not isinstance(metrics, dict) and monitor is None:
        return as_scalars({"metric": metrics})
    names = list(metrics) if isinstance(metrics, dict) else []
    monitor = names[0] if monitor is None and len(names) == 1 else monitor
    if monitor not in names:
        raise ValueError(f"monitor must name the one of metric_fn's {names} that decides the best")
    return as_scalars({"metric": metrics[monitor], **{f"val_{x}": metrics[x] for x in names}})


def rows_per_step(batch_size: int | None, examples: int) -> int:
    return examples if batch_size is None else min(count("batch_size", batch_size), examples)


def as_params(params: PyTree) -> PyTree:
    params = as_arrays(params, "params")
    as_selection(None).mask(Leaves.of(params))  # There must be something to train.
    return params


@compiled
def fit_checked(
    loss_fn: LossFn,
    start: PyTree | FitState,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    key: jax.Array,
    *,
    steps: int,
    batch_size: int,
    validation: PyTree = None,
    metric_fn: MetricFn | None = None,
    sign: int = 1,
    eval_every: int = 1,
    patience: Number | None = None,
    min_delta: Number = 0,
    monitor: str | None = None,
    shares: jax.Array | None = None,
    resample: jax.Array | None = None,
    member: jax.Array | None = None,
) -> FitResult:
    """A `member` of an ensemble trains on the rows `resample`, with its own keys for the loss."""
    state = start if isinstance(start, FitState) else _initial_state(start, optimizer)
    model = Packed.of(state.params)

    def loss(arrays: list[jax.Array], batch: PyTree) -> jax.Array:
        return loss_fn(model.unpack(arrays), batch, key)

    data = match_targets(loss, model.arrays, data, batch_size)
    examples, loss_key = example_count(data, "data"), salted(key, "loss")
    trainer = Trainer(
        loss_fn,
        optax.with_extra_args_support(optimizer),
        Batches((data, shares), examples, batch_size, stream(key, "batches"), resample),
        loss_key if member is None else jax.random.fold_in(loss_key, member),
    )
    if metric_fn is None:
        result = train(trainer, state, steps)
    else:

        def metric(arrays: list[jax.Array], batch: PyTree) -> jax.Array:
            return metric_fn(model.unpack(arrays), batch)

        validation = match_targets(metric, model.arrays, validation)
        stopper = EarlyStopping(math.inf if patience is None else patience, sign, min_delta)
        result = train_and_validate(
            trainer,
            state,
            steps,
            lambda params: _named(metric_fn(params, validation), monitor),
            max(min(eval_every, steps), 1),
            stopper,
            may_stop=patience is not None,
        )
    flagged = result.state._replace(diverged=announce(result.diverged))
    return dataclasses.replace(result, state=flagged)


def _initial_state(params: PyTree, optimizer: optax.GradientTransformation) -> FitState:
    leaves = Leaves.of(params)
    visible = leaves.only(leaves.floats, leaves.pick(leaves.floats))
    zero = jnp.zeros((), jnp.int32)
    return FitState(
        params, optimizer.init(visible), zero, Position(zero, zero), jnp.array(False), None
    )
