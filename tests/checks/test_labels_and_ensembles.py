import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxreg import checks
from tests.checks.support import coverage, linear, words
from tests.support import assert_close, normal

X, W, STACK = normal(30, 4), normal(4, 3), normal(7, 4)
LABELS = np.argmax(X @ W, 1)


@pytest.mark.long
@pytest.mark.parametrize("spread", ["all", "others"])
def test_label_noise_equals_smoothing(spread):
    def check(seed):
        return checks.label_smoothing(linear, W, X, LABELS, 0.2, key=seed, spread=spread)

    logits = np.asarray(X @ W)
    exact = 0.2 * np.mean(logits.max(1) - logits.mean(1)) * (1.5 if spread == "others" else 1)
    assert check(0).holds
    assert_close(check(0).predicted, exact)
    assert 0.92 < coverage(check, exact) < 0.98


def test_also_with_padding_and_masked_classes():
    def model(w, x):
        return jnp.pad(x @ w, ((0, 0), (0, 2)), constant_values=-jnp.inf).at[0].set(jnp.nan)

    labels = np.where(np.arange(30) % 5, LABELS, -100)
    assert checks.label_smoothing(model, W, X, labels, 0.2, key=0, ignore_index=-100).holds


def test_but_not_with_class_weights_on_a_small_batch():
    weights, surprises = np.array([1, 20, 20]), -special.log_softmax([4.0, 0, 0])
    report = checks.label_smoothing(
        linear, jnp.eye(3), [[4, 0, 0]], [0], 0.3, key=0, class_weights=weights
    )
    assert abs(report.measured - 0.2 * (surprises[1] - surprises[0])) < 3 * report.stderr
    assert report.fails and "With class weights" in words(report)


def test_neither_rare_flips_nor_rounding_make_it_fail():
    def run(smoothing):
        return [
            checks.label_smoothing(linear, s * W, X, y, smoothing, key=0)
            for s, y in [(1, LABELS), (1e4, LABELS[::-1])]
        ]

    for reports in jax.vmap(run)(jnp.array([0, *np.geomspace(1e-10, 1, 21)])):
        assert reports.holds[0] and not reports.fails.any()


def exact_error(combine, size, stack=STACK):
    predictions = np.asarray(stack @ X.T)
    subsets = itertools.combinations(predictions, size)
    return np.mean([(combine(each, axis=0) - X[:, 0]) ** 2 for each in subsets])


@pytest.mark.slow
def test_the_ensemble_formula_is_exact_for_the_mean():
    report = checks.ensemble(linear, STACK, X, X[:, 0], [1, 3, 7], key=0, max_samples=8192)
    assert report.holds.all()
    assert_close(report.predicted, np.array([exact_error(np.mean, k) for k in (1, 3, 7)]))
    exact = exact_error(np.mean, 3)
    assert (
        0.92 < coverage(lambda s: checks.ensemble(linear, STACK, X, X[:, 0], key=s), exact) < 0.98
    )


def test_and_fails_for_the_median_of_members_with_an_outlier():
    stack = STACK.at[0].mul(30)
    report = checks.ensemble(linear, stack, X, X[:, 0], 5, key=0, combine=jnp.median)
    assert abs(report.measured - exact_error(np.median, 5, stack)) < 3 * report.stderr
    assert report.fails and "for the plain mean" in words(report)


def test_classifiers_and_a_large_offset():
    assert checks.ensemble(linear, normal(6, 4, 3), X, LABELS, key=0, logits=True).holds
    for scale in (1e-5, 1e-3, 1e-1):
        far = checks.ensemble(
            lambda w, x: 1e4 + x @ w, scale * STACK, X, np.full(30, 1e4), [2, 7], key=0
        )
        assert not far.fails.any()


def test_bad_arguments():
    with pytest.raises(ValueError, match="has 7 members"):
        checks.ensemble(linear, STACK, X, X[:, 0], 8, key=0)
    with pytest.raises(ValueError, match="needs class numbers"):
        checks.label_smoothing(linear, W, X, np.eye(3)[LABELS], 0.1, key=0)
