import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

from jaxreg import checks
from tests.checks.support import linear, words
from tests.support import assert_close, normal

X, Y = normal(200, 30) * 0.8 ** np.arange(30), 3 * normal(200)
CURVATURES = np.linalg.eigvalsh(np.float64(2 * X.T @ X / 200))[::-1]
TARGETS = X @ normal(30) + 0.1 * Y
BEST = np.linalg.lstsq(np.float64(X), np.float64(TARGETS))[0]


def test_l2_shrinks_least_squares_exactly_as_theory_says():
    def check(strength):
        return checks.l2_shrinkage(linear, BEST, X, TARGETS, strength, key=0)

    strengths = np.array([0.01, 0.3, 10])
    report = jax.vmap(check)(strengths)
    exact = CURVATURES[:8] / (CURVATURES[:8] + strengths[:, None])
    assert report.holds.all()
    assert_close(report.curvature[0], CURVATURES[:8])
    assert ((report.low <= exact) & (exact <= report.high)).all()


def test_repeated_curvatures_and_a_selection():
    def model(params, x):
        return x @ params["kernel"] + params["bias"]

    params = {"kernel": normal(30, 3), "bias": normal(3)}
    report = checks.l2_shrinkage(
        model, params, X, model(params, X), 0.5, key=0, where="kernel", directions=6
    )
    assert report.holds.all()
    assert_close(report.curvature, np.repeat(CURVATURES[:2], 3))


@pytest.mark.slow
def test_for_logistic_regression_it_holds_only_at_a_small_strength(float64):
    x, loss = normal(200, 2), optax.sigmoid_binary_cross_entropy
    y = (x @ jnp.array([3.0, 1.0]) + normal(200) > 0).astype(float)

    def solution(strength):
        both = jax.value_and_grad(lambda w: loss(x @ w, y).mean() + strength / 2 * w @ w)
        return optimize.minimize(jax.jit(both), np.zeros(2), jac=True, tol=1e-12).x

    best = solution(0)
    axes = np.linalg.eigh(jax.hessian(lambda w: loss(x @ w, y).mean())(best))[1][:, ::-1]
    weak, strong = (
        checks.l2_shrinkage(linear, best, x, y, a, key=0, loss=loss) for a in (1e-5, 0.1)
    )
    assert weak.holds[1] and strong.fails.all()
    assert_close(strong.measured, solution(0.1) @ axes / (best @ axes), 1e-3)
    assert "is not quadratic" in words(strong)


def test_a_quadratic_loss_need_not_be_at_its_minimum():
    away = checks.l2_shrinkage(linear, BEST + normal(30, seed=1), X, TARGETS, 0.01, key=0)
    assert away.holds.all()


@pytest.mark.slow
def test_it_does_not_judge_without_a_solution_or_an_upward_curve():
    hasty = checks.l2_shrinkage(linear, BEST, X, TARGETS, 0.01, key=0, iterations=4)
    assert not hasty.fails.any() and "more iterations" in words(hasty)
    saddle = checks.l2_shrinkage(lambda w, x: jnp.cos(w) * x, 0.1, [1.0], [-5.0], 0.01, key=0)
    assert saddle.verdict == "inconclusive" and "does not curve upward" in words(saddle)


def test_early_stopping_matches_l2_only_far_from_the_strength():
    steps = np.array([1, 30, 3000])
    report = jax.vmap(lambda n: checks.early_stopping(linear, normal(30), X, Y, 0.02, n, key=0))(
        steps
    )
    descent = 1 - (1 - 0.02 * CURVATURES[:8]) ** steps[:, None]
    ridge = CURVATURES[:8] / (CURVATURES[:8] + 1 / (0.02 * steps[:, None]))
    assert_close(
        (report.measured, report.quadratic, report.predicted), (descent, descent, ridge), 1e-3
    )
    assert ((report.low <= descent) & (descent <= report.high)).all()
    assert (report.holds == (abs(descent / ridge - 1) < 0.05)).all()
    assert (report.fails == ~report.holds).all() and report.holds[0].all() and report.fails[1, 0]
    assert "even for a quadratic loss" in report[1, 0].reason


def test_a_rate_that_is_too_high_and_bad_traced_settings():
    def check(rate, steps):
        return checks.early_stopping(linear, jnp.zeros(30), X, Y, rate, steps, key=0, directions=1)

    reports = jax.vmap(check)(jnp.array([1.5, -1, 0.1]), jnp.array([11, 10, 0]))
    assert "learning rate is too high" in reports[0, 0].reason
    assert np.isnan(reports.measured[1:]).all()
    with pytest.raises(ValueError, match="steps must be"):
        check(0.1, 0)


@pytest.mark.parametrize("noise", [0, 1e4])
def test_rounding_never_makes_an_exact_case_fail(noise):
    x = X[:, :5]
    y = x @ normal(5) + noise * (Y - x @ np.linalg.lstsq(np.float64(x), np.float64(Y))[0])
    small = np.geomspace(1e-10, 1e-2, 9)
    shrunk = jax.vmap(lambda a: checks.l2_shrinkage(linear, normal(5), x, y, a, key=0))(small)
    stopped = jax.vmap(lambda r: checks.early_stopping(linear, 9 + normal(5), x, y, r, 3, key=0))(
        small
    )
    assert not shrunk.fails.any() and not stopped.fails.any() and stopped.holds.any()
    assert "rounding is too large" in shrunk[0, 0].reason
