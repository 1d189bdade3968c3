import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import linear, theory
from tests.linear.support import regression
from tests.support import assert_close


@pytest.mark.slow
def test_l2_and_l1_solutions_equal_the_solvers():
    X, minimum = regression(30, 5)[0], np.array([2, -0.3, 0.05, 1, -4])
    path = linear.ridge(X, X @ minimum, [0, 0.5], fit_intercept=False)
    assert_close(theory.l2_solution(X.T @ X / 30, minimum, [0, 0.5]), path.coef, 1e-10)
    curvature = np.array([3, 1, 2, 0, 0.1])
    X = np.diag((5 * curvature) ** 0.5)
    for formula, solver in [(theory.l1_solution, linear.lasso), (theory.l2_solution, linear.ridge)]:
        path = solver(X, X @ minimum, [0, 0.2, 1], fit_intercept=False)
        for hessian in (curvature, np.diag(curvature), curvature[:, None].tolist()):
            assert_close(formula(hessian, minimum, [0, 0.2, 1]), path.coef, 1e-7)


def test_hessians_without_a_formula_are_refused():
    with pytest.raises(ValueError, match=r"linear\.lasso"):
        theory.l1_solution([[2, 1], [1, 2]], [1, 1], 0.1)
    for hessian in ([[1, 2], [2, 1]], [[2, 1], [0, 2]], [1, -1], [1, 1, 1]):
        with pytest.raises(ValueError, match="hessian"):
            theory.l2_solution(hessian, [1, 1], 0.1)
    for formula in (theory.l1_solution, theory.l2_solution):
        assert jnp.isnan(jax.jit(formula)(jnp.array([[1.0, 2], [2, 1]]), jnp.ones(2), 0.1)).all()


def test_early_stopping_equals_gradient_descent():
    curvature, w = np.array([15, 10, 3, 1e-12, 0]), np.zeros(5)
    for kept in theory.early_stopping_shrinkage(curvature, 0.1, range(8)):
        np.testing.assert_allclose(kept, w, 1e-12)
        w = w - 0.1 * curvature * (w - 1)


def test_steps_and_strengths_shrink_alike():
    for curvature in (1e-9, 0.3, 9):
        strengths = theory.strength_for_steps([1, 7, 40], 0.1, curvature)
        kept = theory.early_stopping_shrinkage(curvature, 0.1, [1, 7, 40])
        np.testing.assert_allclose(theory.ridge_shrinkage(curvature, strengths), kept, 1e-12)
        np.testing.assert_allclose(theory.steps_for_strength(strengths, 0.1, curvature), [1, 7, 40])
    np.testing.assert_allclose(theory.strength_for_steps(50, 0.1, [0, 1e-9]), 0.2, 1e-7)
    assert theory.strength_for_steps(0, 0.1) == theory.steps_for_strength(0, 0.1) == np.inf
    with pytest.raises(ValueError, match="overshoots"):
        theory.strength_for_steps(5, 0.1, 10)


@pytest.mark.parametrize("shape", [(30, 5), (6, 12)])
def test_bias_and_variance_equal_those_of_the_fits(shape):
    X, coef = regression(*shape)[0], np.linspace(-1, 2, shape[1])
    others = regression(50, shape[1], seed=1)[0]
    for points, covariance in [(X, None), (others, others.T @ others / 50)]:
        risk = theory.ridge_risk(X, coef, 0.7, [0, 0.1, 3], covariance=covariance)
        # Ridge is linear in y, so each row's noise adds its own variance.
        responses = linear.ridge(X, np.eye(len(X)), [0, 0.1, 3], fit_intercept=False).predict(
            points
        )
        bias = np.mean((responses @ X @ coef - points @ coef) ** 2, 1)
        assert_close(
            [risk.squared_bias, risk.variance], [bias, 0.7 * (responses**2).sum(2).mean(1)], 1e-9
        )


def test_gradient_flow_has_at_most_1_69_times_the_risk_of_ridge():
    X, coef, strengths = regression(20, 12)[0], np.linspace(-1, 2, 12), np.geomspace(1e-3, 1e2, 50)
    stopped = theory.early_stopping_risk(X, coef, 1, 1e-6, 1e6 / strengths, covariance=np.eye(12))
    ratios = stopped.total / theory.ridge_risk(X, coef, 1, strengths, covariance=np.eye(12)).total
    assert 1.05 < ratios.max() <= 1.69


def test_the_ensemble_error_is_that_of_the_average():
    members, x = np.array([0.5, 1.2, 2.0, 0.9]), np.linspace(-1, 1, 7)
    errors = jaxreg.ensemble_errors(lambda w, x: w * x, members, x, x)
    truth = np.mean((members.mean() * x - x) ** 2)
    assert_close(theory.ensemble_error(errors.variance, errors.covariance, 4), truth)
    with pytest.raises(ValueError, match="covariance"):
        theory.ensemble_error(1, 2, 4)


def test_transformations(strict):
    def kept(strength):
        return theory.ridge_shrinkage([1.0, 3.0], strength).sum()

    slopes = jax.jit(jax.vmap(jax.grad(kept)))(jnp.array([1.0, -1.0]))
    assert_close(slopes[0], -1 / 4 - 3 / 16)
    assert jnp.isnan(slopes[1])
    assert theory.ridge_shrinkage(jnp.ones(2), 1).dtype == np.float32
    assert theory.ridge_shrinkage([1, 1], 1).dtype == np.float64
