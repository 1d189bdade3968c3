"""Seeded properties: the order of the rows changes nothing, and whole weights are repeated rows."""

import functools

import numpy as np
import pytest

import jaxreg
from jaxreg import linear
from tests.linear.support import TALL, WIDE, regression
from tests.support import assert_close


def validated(X, y, folds, **options):
    found = linear.lasso_cv(X, y, 0.1, key=None, folds=folds, **options)
    return found.fold_errors, found.error, found.stderr, found.path.coef


def model(solver, *numbers, **fixed):
    def solve(X, y, folds, **options):
        fit = solver(X, y, *numbers, **fixed, **options)
        return fit.coef, fit.intercept

    return solve


def logistic(X, y, folds, **options):
    return model(linear.solve, jaxreg.l2(0.1), loss="logistic")(X, y > 3, folds, **options)


SOLVERS = {
    "lasso": model(linear.lasso, 0.1),
    "elastic_net": model(linear.elastic_net, 0.1, 0.5),
    "constrained_lasso": model(linear.constrained_lasso, 1.0),
    "constrained_ridge": model(linear.constrained_ridge, 0.3),
    "solve": model(linear.solve, jaxreg.l1(0.1)),
    "logistic": logistic,
    "lasso_cv": validated,
    "degrees_of_freedom": lambda X, y, _, **options: linear.degrees_of_freedom(X, 0.1, **options),
    "ridge": model(linear.ridge, 0.1),
}
CASES = [("ridge", WIDE), ("lasso_cv", WIDE), *((name, TALL) for name in SOLVERS)]


def draws(shape):
    """Rows with their folds, whole weights that add up to the number of rows, and an order."""
    for seed in range(4):
        rng, rows = np.random.default_rng(seed), shape[0]
        counts = np.bincount([0, 1, 2, *rng.integers(rows, size=rows - 3)], minlength=rows)
        data = *regression(*shape, seed=seed), np.arange(rows) % 3
        yield data, counts, rng.permutation(rows), bool(seed % 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "shape"), CASES)
def test_rows_may_be_permuted_or_repeated_in_place_of_weights(name, shape):
    for data, counts, order, standardize in draws(shape):
        solver = functools.partial(SOLVERS[name], standardize=standardize)
        weighted = solver(*data, sample_weight=counts)
        assert_close(solver(*(x[order] for x in data), sample_weight=counts[order]), weighted)
        assert_close(solver(*(x.repeat(counts, 0) for x in data)), weighted)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [WIDE, TALL])
def test_leave_one_out_residuals_follow_their_rows(shape):
    for (X, y, _), counts, order, _ in draws(shape):
        found = linear.ridge_loo(X, y, 0.1, sample_weight=counts)
        moved = linear.ridge_loo(X[order], y[order], 0.1, sample_weight=counts[order])
        expected = found.residuals[order], found.error, found.stderr, found.gcv
        assert_close((moved.residuals, moved.error, moved.stderr, moved.gcv), expected, 1e-9)
