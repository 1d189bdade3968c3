"""A fit that fails raises or, if traced, is NaN. It never passes for a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import linear
from tests.linear.support import TALL, regression

X, y = regression(*TALL)
POWERS = np.vander(np.linspace(3, 9, 40), 9)[:, :-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda: linear.lasso(POWERS, y, 1e-12),
        lambda: linear.lasso(POWERS, y, 1e-12, tol=1e-12),
        lambda: linear.lasso_cv(POWERS, y, 1e-12, key=0, folds=2),
        lambda: linear.solve(POWERS, y, jaxreg.l1(1e-3)),
    ],
)
def test_a_fit_that_does_not_converge_raises(call):
    with pytest.raises(ValueError, match=r"1 of 1 fits did not converge.*decorrelate"):
        call()


@pytest.mark.slow
def test_a_traced_fit_that_does_not_converge_is_nan_in_its_own_lane():
    fit = jax.jit(linear.lasso)(POWERS, y, jnp.array([1e-12, 1e12]))
    assert fit.converged.tolist() == [False, True]
    assert fit.gap[0] > 1e-4
    assert jnp.isnan(fit.predict(POWERS)).sum(1).tolist() == [40, 0]


@pytest.mark.slow
def test_separable_classes_have_no_optimum_without_a_penalty():
    data = jnp.asarray(X), X[:, 0] > np.median(X[:, 0])
    with pytest.raises(ValueError, match="a plane separates the classes"):
        linear.solve(*data, jaxreg.l2(0), loss="logistic")
    assert linear.solve(*data, jaxreg.l2(1e-4), loss="logistic").converged
    assert linear.solve(data[0], np.arange(40) % 2, jaxreg.l2(0), loss="logistic").converged


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_squares_beyond_the_range_of_float32_are_refused(scale):
    with pytest.raises(ValueError, match="squares of X overflow or underflow float32"):
        linear.ridge(jnp.asarray(scale * X), y, 0)
