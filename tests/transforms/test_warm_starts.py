"""Inside an optimizer, a prox starts from the present weights and may cut its search short."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.support import assert_close, assert_equal, descend, normal

SHAPE, STEPS = (6, 40), 150
# Noisy gradients of very different sizes, and none at all for some weights.
SIZES = np.exp(2 * normal(*SHAPE)) * (np.arange(40) > 3)
GRADIENTS = SIZES * (normal(STEPS, *SHAPE) + 0.5 * normal(*SHAPE, seed=1))


def history(make, numbers, rate, denominators=0.1 + SIZES):
    """For each number, the weights after each step, and the exact prox of that step."""

    def run(number):
        penalty = make(number)
        method = jaxreg.Method(
            "fixed", {}, lambda leaf: jaxreg.Move(leaf.gradient, {}, jnp.asarray(denominators))
        )
        optimizer = jaxreg.proximal(method, rate, penalty)

        def step(carry, gradient):
            w, state = carry
            updates, state = optimizer.update(gradient, state, w)
            exact = penalty.prox(w - rate * gradient / denominators, rate / denominators)
            return (w + updates, state), (w + updates, exact)

        start = penalty.prox(normal(*SHAPE), 1.0)
        return jax.lax.scan(step, (start, optimizer.init(start)), GRADIENTS)[1]

    return map(np.asarray, jax.jit(jax.vmap(run))(jnp.array(numbers)))


def test_a_group_lasso_step_is_close_to_the_exact_prox_and_has_its_zeros():
    found, exact = history(lambda a: jaxreg.group_lasso(a, group_axis=1), [0.05, 0.2], 0.1)
    assert (found[exact == 0] == 0).all()
    assert 0.02 < np.mean(exact == 0) < 0.98
    assert np.abs(found - exact).max() < 0.1 * 0.25
    assert np.abs(found - exact).mean() < 0.1 * 1e-3


@pytest.mark.parametrize("make", [jaxreg.l2_ball, lambda r: jaxreg.max_norm(r, group_axis=0)])
def test_a_norm_step_is_feasible_and_close_to_the_exact_prox(make):
    radii = [0.0, 1e-3, 3.0, 100.0]
    errors = []
    for rate in 1e-2, 1e-3:
        # No step is twice the mean, from where it would be cut short.
        found, exact = history(make, radii, rate, 20 * np.maximum(SIZES.clip(0, 5) / 5, 0.55))
        for radius, weights in zip(radii, found, strict=True):
            assert np.linalg.norm(weights, axis=2).max() <= radius * (1 + 1e-5)
        assert_close(found[3], exact[3])
        errors.append(np.abs(found - exact)[2, 1:].max())
    assert errors[0] < 1e-2  # Less than one step, and of second order in it.
    assert errors[1] < errors[0] / 50


def test_a_ball_step_is_the_exact_prox():
    found, exact = history(jaxreg.l1_ball, [0.0, 1e-3, 30.0, 1e4], 0.1)
    assert_close(found, exact, 0, atol=2e-6)
    assert (np.abs(found[:3]).sum((2, 3)) <= np.array([[0], [1e-3], [30]]) * (1 + 1e-4)).all()


@pytest.mark.parametrize("per_leaf", [False, True])
def test_a_top_k_step_is_the_exact_prox_through_ties(per_leaf):
    penalty, w = jaxreg.top_k(50, per_leaf=per_leaf), jnp.round(2 * normal(*SHAPE))
    optimizer = jaxreg.prox_sgd(1.0, penalty)
    for gradient in jnp.round(normal(5, *SHAPE)):
        moved = np.asarray(w - gradient).ravel()
        moved = np.where(np.argsort(np.argsort(-abs(moved), stable=True)) < 50, moved, 0)
        w = w + optimizer.update(gradient, optimizer.init(w), w)[0]
        assert_equal(w.ravel(), moved)


def test_a_start_outside_a_norm_is_scaled_down_and_not_wiped():
    optimizer = jaxreg.prox_adam(1e-3, jaxreg.max_norm(1.0, group_axis=0))
    w = descend(optimizer, lambda w: w[0, 0] ** 2, jnp.array([[4.0, 3.0]]), 3)
    assert_close(w, np.array([[0.8, 0.6]]), 0, atol=3e-3)


def test_a_step_far_past_a_small_ball_ends_on_its_surface():
    optimizer, w = (
        jaxreg.prox_adam(10.0, jaxreg.max_norm(1.0, group_axis=0)),
        jnp.full((1, 2), 0.01),
    )
    _, state = optimizer.update(-w, optimizer.init(w), w)
    moved = optax.apply_updates(w, optimizer.update(-w, state, w)[0])
    assert_close(moved, np.full((1, 2), 0.5**0.5))


@pytest.mark.parametrize("strength", [0.0, 1e-30, 1e-3])
def test_a_group_of_zeros_wakes_up_under_any_strength(strength):
    optimizer = jaxreg.prox_adam(0.1, jaxreg.group_lasso(strength, group_axis=0))
    w = descend(optimizer, lambda w: w[0] @ jnp.array([-1.0, 2.0]), jnp.zeros((2, 2)), 1)
    assert_close(w, np.array([[0.1, -0.1], [0, 0]]), 0, atol=1e-4)
