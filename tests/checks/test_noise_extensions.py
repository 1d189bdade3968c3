"""Vectors of variances, layers, sampling to a verdict, inputs and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

import jaxreg
from jaxreg import checks
from tests.checks.support import ONE, coverage, linear, square, words
from tests.support import assert_close, init_mlp, mlp, normal

X, VARIANCES = normal(50, 4), np.geomspace(1e-5, 1, 11)


@pytest.mark.slow
def test_at_a_perfect_fit_the_difference_is_of_second_order():
    # The gap is 4η + 3η², so it holds up to η = 1/15.
    report = checks.weight_noise(square, 1.0, ONE, ONE, VARIANCES[::-1], key=0)
    assert_close(report.holds_between, (1e-5, VARIANCES[7]))
    assert words(report).count("grows as variance^2.0") == 2
    assert "It holds for variances from 1e-05 to 0.0316" in words(report)
    assert_close(
        report[3].measured, checks.weight_noise(square, 1.0, ONE, ONE, VARIANCES[7], key=0).measured
    )


def test_with_a_residual_it_is_of_first_order_and_never_holds():
    report = checks.weight_noise(square, 1.5, ONE, ONE, pd.Series(VARIANCES), key=0)
    assert_close((report.order, report.remainder_order), (1, 2), 0.02)
    assert np.isnan(report.holds_between).all()
    assert "not shown to hold at any" in words(report)
    with pytest.raises(ValueError, match="give the check a vector"):
        _ = report[0].order


def test_an_exact_equivalence_has_no_order():
    report = checks.weight_noise(linear, normal(4), X, X[:, 0], VARIANCES[2:], key=0)
    assert report.holds.all() and np.isnan(report.order)


@pytest.mark.slow
def test_layers_add_up_and_only_the_last_holds():
    params, y = init_mlp(4, 6, 1), 3 + normal(50)
    params[0]["bias"] += 1
    whole = checks.weight_noise(mlp, params, X, y, 1e-3, key=0)
    report = checks.weight_noise(mlp, params, X, y, [1e-3, 2e-3], key=0, by_layer=True)
    assert report.layers == ("0", "1")
    assert report.verdict.tolist() == [["fails"] * 2, ["holds"] * 2]
    assert_close(report.penalty[:, 0].sum(), whole.penalty)
    assert abs(report.noise_gap[:, 0].sum() - whole.noise_gap) < 3 * whole.stderr
    alone = checks.weight_noise(mlp, params, X, y, 1e-3, key=0, where="0/*")
    assert_close(report.noise_gap[0, 0], alone.noise_gap, 1e-3)
    assert str(report).split()[:2] == ["layer", "variance"]


def until_conclusive(seed, tolerance):
    return checks.weight_noise(
        square, 1.5, ONE, ONE, 0.01, key=seed, samples=128, max_samples=8192, tolerance=tolerance
    )


def test_sampling_doubles_until_there_is_a_verdict():
    reports = jax.vmap(until_conclusive, (None, 0))(0, jnp.array([0.05, 0.25, 0.31, 0.2811]))
    assert reports.verdict.tolist() == ["fails", "fails", "holds", "inconclusive"]
    assert reports.samples[0] == 128 < reports.samples[1] and reports.samples[3] == 8192
    assert set(reports.samples.tolist()) <= {128 * 2**i for i in range(7)}


def test_repeated_looks_keep_the_coverage_where_stopping_is_most_tempting():
    # The exact gap is on the edge of the band, so any verdict is a miss.
    assert 0.92 < coverage(lambda seed: until_conclusive(seed, 0.1153 / 0.09 - 1), 0.1153) < 0.98


@pytest.mark.slow
def test_input_noise_holds_for_a_linear_model_and_fails_for_a_square():
    w = normal(4, 2)
    report = checks.input_noise(linear, w, X, normal(50, 2), [1e-3, 1], key=0)
    assert report.holds.all()
    assert_close(report.measured, np.array([1e-3, 1]) * jnp.sum(w**2), 1e-4)

    def check(seed):
        return checks.input_noise(lambda w, x: w * x**2, 1.0, [1.5], ONE, 0.01, key=seed)

    assert check(0).fails and "Input noise" in words(check(0))
    assert 0.92 < coverage(check, 0.1153) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("centres", [0, 1])
def test_input_noise_with_a_loss_and_a_selection_against_plain_sampling(centres, float64):
    def model(params, inputs):
        x = inputs["x"] - inputs["x"].mean(0) if centres else inputs["x"]
        return mlp(params, x + inputs["offset"])

    params, labels, x = init_mlp(4, 5, 3), np.arange(5) % 3, normal(5, 4)
    loss = optax.softmax_cross_entropy_with_integer_labels
    inputs = {"x": x, "offset": x}
    report = checks.input_noise(model, params, inputs, labels, 0.01, key=0, loss=loss, where="x")
    mean_loss = jax.vmap(lambda e: loss(model(params, inputs | {"x": x + e}), labels).mean())
    noise = 0.1 * normal(50_000, 5, 4)
    gaps = (mean_loss(noise) + mean_loss(-noise)) / 2 - mean_loss(0 * noise[:1])
    assert abs(report.measured - gaps.mean()) < 3 * jnp.hypot(report.stderr, gaps.std() / 223)


@pytest.mark.slow
def test_gradients_disagree_at_a_perfect_fit_although_the_values_agree():
    # The gap is η(6w² - 2) + 3η², and the penalty 4ηw²: slopes of 12η and 8η.
    assert checks.weight_noise(square, 1.0, ONE, ONE, 1e-3, key=0).holds

    def check(seed):
        return checks.weight_noise_gradient(square, 1.0, ONE, ONE, 1e-3, key=seed)

    assert check(0).fails and "even where its value is 0" in words(check(0))
    assert_close((check(0).cosine, check(0).norm_ratio), (1, 1.5), 0.05)
    assert 0.92 < coverage(check, 0.5) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(4, 2), (4, 5, 2)])
def test_gradients_agree_for_noise_on_a_last_layer(widths):
    report = checks.weight_noise_gradient(
        mlp, init_mlp(*widths), X, normal(50, 2), [0, 1e-2], key=0, where=f"{len(widths) - 2}/*"
    )
    assert report.holds.all()


@pytest.mark.slow
def test_the_gradients_distance_against_the_dense_hessian(float64):
    flat, unravel = ravel_pytree(init_mlp(4, 3, 3))
    x, labels = normal(20, 4), np.arange(20) % 3
    loss = optax.softmax_cross_entropy_with_integer_labels

    def gap(w):
        return jnp.trace(jax.hessian(lambda w: loss(mlp(unravel(w), x), labels).mean())(w)) / 2

    penalty = jax.grad(
        lambda w: jaxreg.gauss_newton_penalty(mlp, unravel(w), x, labels, 1, loss=loss)
    )(flat)
    exact = jnp.linalg.norm(jax.jit(jax.grad(gap))(flat) - penalty) / jnp.linalg.norm(penalty)

    def check(seed):
        return checks.weight_noise_gradient(
            mlp, unravel(flat), x, labels, 1e-6, key=seed, loss=loss, samples=256
        )

    assert 0.92 <= coverage(check, exact, 200) <= 0.98


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", [None, optax.squared_error])
@pytest.mark.parametrize("check", [checks.input_noise, checks.weight_noise_gradient])
def test_rounding_never_makes_an_exact_case_fail(check, loss):
    def run(variance, offset):
        w = 30 * normal(4)
        return check(linear, w, X, X @ w + offset, variance, key=0, loss=loss, samples=64)

    grid = jaxreg.grid(variance=np.geomspace(1e-14, 1, 15), offset=[0, 1, 1e4])
    reports = jax.vmap(run)(*grid.values())
    assert reports.holds.any() and not reports.fails.any()


@pytest.mark.parametrize("check", [checks.weight_noise, checks.weight_noise_gradient])
def test_rounding_never_makes_a_wrong_case_hold(check):
    def run(target):
        return check(square, 1.5, ONE, target * ONE, np.geomspace(1e-14, 1e-3, 12), key=0)

    reports = jax.vmap(run)(jnp.array([1, -100, 1e4]))
    assert reports.fails.any() and not reports.holds.any()
