import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import jaxreg
from jaxreg import checks
from tests.checks.support import coverage, words
from tests.support import assert_close, normal

X, W, LABELS = normal(30, 4), normal(4, 3), np.arange(30) % 3
MASKS = 2.0 * np.array(list(itertools.product([0, 1], repeat=4)))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def dropped(rate=0.5, after=lambda y: y, drop=jaxreg.dropout):
    return lambda w, x, key: after(drop(key, x, rate) @ w)


@pytest.mark.long
@pytest.mark.parametrize("drop", [jaxreg.dropout, jaxreg.gaussian_dropout])
def test_dropout_is_a_weighted_ridge_for_linear_regression(drop):
    def check(seed):
        return checks.dropout(dropped(0.2, drop=drop), W, X, normal(30, 3), key=seed)

    assert check(0).holds
    assert 0.92 < coverage(check, 0.25 * jnp.sum(jnp.mean(X**2, 0) @ W**2)) < 0.98


@pytest.mark.slow
def test_it_fails_for_a_confident_classifier_and_holds_for_a_timid_one():
    def check(seed, scale=3.0):
        return checks.dropout(dropped(), scale * W, X, LABELS, key=seed, loss=cross_entropy)

    each = jax.vmap(lambda mask: cross_entropy((mask * X) @ (3 * W), LABELS).mean())(MASKS)
    assert 0.92 < coverage(check, each.mean() - cross_entropy(X @ (3 * W), LABELS).mean()) < 0.98
    report, p = check(0), special.softmax(X @ (3 * W), 1)
    penalty = jnp.mean(jnp.sum(X**2 * (p @ (3 * W.T) ** 2 - (p @ (3 * W.T)) ** 2), 1)) / 2
    assert abs(report.predicted - penalty) < 3 * report.predicted_stderr
    assert report.fails and "Zeroing a unit is too large" in words(report)
    assert check(0, 0.05).holds


@pytest.mark.slow
def test_a_mask_that_a_scan_reuses_has_its_cross_terms():
    def model(w, x, key):
        return jax.lax.scan(lambda y, _: (y + dropped()(w, x, key), None), 0 * x @ w, length=3)[0]

    report = checks.dropout(model, W, X, normal(30, 3), key=0)
    assert report.holds
    assert abs(report.measured - 9 * jnp.sum(jnp.mean(X**2, 0) @ W**2)) < 3 * report.stderr


@pytest.mark.slow
def test_rates_sweep_and_neither_rare_drops_nor_rounding_mislead():
    rates = jnp.array([0, 1e-10, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-2, 0.5])

    def run(rate):
        exact = checks.dropout(dropped(rate), W, X, 1e4 + normal(30, 3), key=0)
        wrong = checks.dropout(dropped(rate, jnp.square), W, X, -50 + 0 * X @ W, key=0)
        scaled = checks.weight_scaling(dropped(rate), W, X, key=0)
        return exact, wrong, scaled

    exact, wrong, scaled = jax.vmap(run)(rates)
    assert scaled.holds[0] and scaled.holds[-1] and wrong.fails[-1]
    assert not (exact.fails | scaled.fails).any()
    assert not wrong.holds.any()
    assert "Hardly anything was dropped" in wrong[4].reason + scaled[4].reason


def test_other_randomness_is_refused():
    def foreign(w, x, key):
        return dropped()(w, x * jax.random.bernoulli(key, 0.5, x.shape), key)

    with pytest.raises(ValueError, match="all the model's randomness"):
        checks.dropout(foreign, W, X, X @ W, key=0)
    with pytest.raises(ValueError, match="makes no use of its key"):
        checks.dropout(lambda w, x, key: x @ w, W, X, X @ W, key=0)
    with pytest.raises(ValueError, match="makes no use of its key"):
        checks.weight_scaling(lambda w, x, key: x @ w, W, X, key=0)
    with pytest.raises(ValueError, match="with logits=True, 'geometric'"):
        checks.weight_scaling(dropped(), W, X, key=0, mean="geometric")


@pytest.mark.parametrize("w", [W, W[:, 0]])
def test_weight_scaling_is_the_geometric_mean_of_softmax_regression(w):
    assert checks.weight_scaling(dropped(), 3 * w, X, key=0, logits=True).holds


def distance(each, scaled):
    return np.sqrt(np.sum((each.mean(0) - scaled) ** 2) / each.var(0).sum())


@pytest.mark.slow
def test_but_not_its_arithmetic_mean():
    def check(seed):
        return checks.weight_scaling(dropped(), 3 * W, X, key=seed, logits=True, mean="arithmetic")

    exact = distance(
        special.softmax((MASKS[:, None] * X) @ (3 * W), -1), special.softmax(X @ (3 * W), -1)
    )
    assert check(0).fails
    assert 0.92 <= coverage(check, exact, 200) <= 0.98


@pytest.mark.slow
def test_nor_the_mean_of_a_nonlinear_model():
    def check(seed):
        return checks.weight_scaling(dropped(after=jax.nn.relu), W, X[:1], key=seed)

    exact = distance(np.maximum((MASKS * X[0]) @ W, 0), np.maximum(X[0] @ W, 0))
    assert check(0).fails and "monte_carlo_dropout is closer from about" in words(check(0))
    assert_close(check(0).break_even, exact**-2, 0.3)
    assert 0.92 < coverage(check, exact) < 0.98
