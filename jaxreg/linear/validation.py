"""K-fold cross-validation of an elastic-net path."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.display import is_traced, show, table
from jaxreg._core.dtypes import root
from jaxreg._core.tables import require_one_order
from jaxreg._core.types import Key, Number, PyTree
from jaxreg.linear.data import Data, Weighting, solved
from jaxreg.linear.moments import Moments, merged, moments_of
from jaxreg.linear.results import Fit, require_converged
from jaxreg.linear.selection import Validated
from jaxreg.linear.sparse_regression import (
    ADVICE,
    GRID_POINTS,
    checked_numbers,
    grid_of,
    prefers_gram,
    sparse_fit,
)
from jaxreg.training.folds import fold_numbers

# Beyond these, keeping XᵀX for each fold costs more than it saves.
_MOST_PARTS, _MOST_ENTRIES = 32, 2**27


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class CrossValidation(Validated):
    """Each field has a leading axis for the strengths.

    Attributes:
        path: The fit to all the rows.
        error: The mean squared error of all held-out predictions.
        stderr: Its standard error, across the folds.
        fold_errors: With a column for each fold; for labels, in their sorted order.
        converged: Whether the path and all the folds did.
    """

    fold_errors: Any
    converged: Any

    def __repr__(self) -> str:
        if is_traced(self) or self.error.ndim > 1:
            return f"CrossValidation(error={show(self.error)})"
        fields = [(name, getattr(self, name)) for name in ("error", "stderr", "converged")]
        return table([("strength", self.strength), ("nonzeros", self.path.nonzeros), *fields])


def lasso_cv(
    X: Any,
    y: Any,
    strength: Any = None,
    *,
    key: Key | None,
    folds: Any = 10,
    l1_ratio: Number = 1.0,
    fit_intercept: bool = True,
    tol: Number | None = None,
    **weighting: Unpack[Weighting],
) -> CrossValidation:
    """Score each strength of `lasso`, or of `elastic_net` if `l1_ratio` is below 1.

    `folds` is their number, dealt out as by `jaxreg.k_fold`: with `key=None` in consecutive
    stretches. It may also be a label for each row, which keeps groups of rows together. Each fold
    is centred and standardized by its own training rows.

    >>> X = jnp.arange(20.0)[:, None] % jnp.array([3, 7])
    >>> print(jaxreg.linear.lasso_cv(X, 2 * X[:, 0], key=0, folds=4).best().nonzeros)
    1
    """

    if is_traced((folds, key)):
        raise ValueError("folds and key fix the folds' shapes, so they cannot be traced")
    require_one_order((X, y, folds, weighting.get("sample_weight")), ["index"])

    def solve(data: Data, strength: Any, l1_ratio: Any, tol: Any) -> CrossValidation:
        labels = fold_numbers(folds, len(data.X), key)
        held = [np.flatnonzero(labels == fold) for fold in range(labels.max() + 1)]
        if is_traced((data, strength, l1_ratio, tol)):
            data = jax.tree.map(jnp.asarray, data)
        weights = data.shares
        shares = _like(weights).stack([weights[rows].sum() for rows in held])
        if not is_traced(shares) and not shares.all():
            raise ValueError(f"sample_weight is 0 on all the rows of fold {np.argmin(shares)}")
        as_gram = prefers_gram(data, GRID_POINTS if strength is None else strength.size)
        parts = _parts(data, held) if as_gram else None
        moments = moments_of(data, as_gram) if parts is None else merged(parts, shares)
        strength = grid_of(data, moments, l1_ratio) if strength is None else strength.reshape(-1)
        longest = max(map(len, held))
        padded = np.stack([np.resize(rows, longest) for rows in held])

        def score(number: Any, rows: Any, size: Any) -> tuple[jax.Array, jax.Array]:
            kept = weights * (labels != number)
            train = dataclasses.replace(data, weights=kept / kept.sum())
            if parts is None:
                own = moments_of(train, as_gram)
            else:
                others = shares * (np.arange(len(held)) != number)
                own = merged(parts, others / others.sum())
            fit = sparse_fit(train, own, strength, l1_ratio, tol)
            counts = _like(rows).asarray(weights)[rows] * (np.arange(longest) < size)
            return _error(fit, data.X[rows], data.y[rows], counts), fit.converged

        items = (np.arange(len(held)), padded, np.array(list(map(len, held))))
        scores = _in_turn(score, items, is_traced((data, strength, l1_ratio, tol)))
        return _summed_up(sparse_fit(data, moments, strength, l1_ratio, tol), shares, *scores)

    result = solved(solve, X, y, checked_numbers(strength, l1_ratio, tol), fit_intercept, weighting)
    require_converged(result.converged, result.error, ADVICE)
    return result


def _parts(data: Data, held: list[np.ndarray]) -> Moments | None:
    """The stacked moments of the held-out sets, from which those of any fold add up."""
    if len(held) > _MOST_PARTS or len(held) * data.X.shape[1] ** 2 > _MOST_ENTRIES:
        return None

    def part(rows: np.ndarray) -> Moments:
        weights = None if data.weights is None else data.weights[rows] / data.weights[rows].sum()
        own = dataclasses.replace(data, X=data.X[rows], y=data.y[rows], weights=weights)
        return moments_of(own, True)

    return _stacked(list(map(part, held)))


def _in_turn(function: Callable[..., PyTree], items: tuple[Any, ...], traced: bool) -> PyTree:
    if traced:
        return jax.lax.map(lambda item: function(*item), items)
    return _stacked(list(map(function, *items)))


def _like(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


@jax.jit
def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _error(fit: Fit, X: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
    losses = jnp.mean(jnp.square(fit.predict(X).reshape(-1, *y.shape) - y), 2)
    return losses @ weights / weights.sum()


@jax.jit
def _summed_up(path: Fit, shares: jax.Array, errors: jax.Array, converged: Any) -> CrossValidation:
    stderr = root(jnp.var(errors, 0, ddof=1) / len(errors))
    has_failed = jnp.isnan(path.intercept).reshape(len(stderr), -1).any(1)
    error = jnp.where(has_failed, jnp.nan, shares @ errors)
    return CrossValidation(path, error, stderr, errors.T, path.converged & converged.all(0))
