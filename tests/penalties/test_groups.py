import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.support import assert_close, assert_equal, normal


def hard_problem(spread):
    """Groups of very different sizes, under steps that span up to `exp(±3·spread)`."""
    return normal(40, 30) * jnp.exp(normal(40, 1)), jnp.exp(spread * normal(40, 30, seed=1))


@pytest.mark.parametrize("spread", [0.1, 2, 6])
def test_group_lasso_meets_its_optimality_condition(spread, float64):
    w, step = hard_problem(spread)
    strength = float(jnp.median(jnp.linalg.norm(w / step, axis=1)))
    v = jaxreg.group_lasso(strength, group_axis=0).prox(w, step)
    size = jnp.linalg.norm(v, axis=1, keepdims=True)
    is_zero = size[:, 0] == 0
    assert_equal(is_zero, jnp.linalg.norm(w / step, axis=1) <= strength)
    np.testing.assert_allclose((v + step * strength * v / size)[~is_zero], w[~is_zero], 1e-12)


@pytest.mark.parametrize("spread", [0.1, 2, 6])
def test_a_norm_constraint_meets_its_optimality_condition(spread, float64):
    w, step = hard_problem(spread)
    v = jaxreg.min_max_norm(4.0, 7.0, group_axis=0).prox(w, step)
    np.testing.assert_allclose(
        jnp.linalg.norm(v, axis=1), jnp.clip(jnp.linalg.norm(w, axis=1), 4, 7), 1e-12
    )
    # One multiplier explains the group, and it keeps the Hessian positive: a global minimum.
    at = jnp.arange(40), step.argmax(axis=1)
    multiplier = ((w / v - 1) / step)[at][:, None]
    np.testing.assert_allclose(v * (1 + multiplier * step), w, 1e-9)
    assert (1 + multiplier * step > 0).all()


@pytest.mark.parametrize("spread", [0.1, 2, 6])
@pytest.mark.parametrize("make", [jaxreg.group_lasso, jaxreg.max_norm])
def test_float32_agrees_with_float64(make, spread):
    w, step = map(np.asarray, hard_problem(spread))
    narrow = make(3.0, group_axis=0).prox(w, step)
    with jax.enable_x64(True):
        wide = np.asarray(make(3.0, group_axis=0).prox(np.float64(w), np.float64(step)))
    assert (np.linalg.norm(narrow - wide, axis=1) <= 2e-6 * np.linalg.norm(w, axis=1)).all()


def test_a_group_grows_where_that_is_cheapest_even_from_zero():
    v = jaxreg.unit_norm(group_axis=0).prox(jnp.array([[0.3, 0.0]]), jnp.array([[1.0, 2.0]]))
    assert_close(abs(v), np.array([[0.6, 0.8]]))


def test_a_group_of_zeros_has_no_direction_and_stays():
    for step in 1.0, jnp.ones((2, 2)):
        v = jaxreg.unit_norm(group_axis=0).prox(jnp.array([[0.0, 0.0], [0.0, 0.5]]), step)
        assert_close(v, np.array([[0, 0], [0, 1]]))


def test_the_named_axis_makes_the_groups():
    ones, w = jnp.ones((3, 3, 2, 4)), 3 * normal(2, 5)
    assert_close(jaxreg.max_norm(1, group_axis=-1).prox(ones, 1.0), ones / 18**0.5)
    assert_close(jaxreg.max_norm(1, group_axis=(2, 3)).prox(ones, 1.0), ones / 3)
    by_row, by_column = (jaxreg.unit_norm(group_axis=axis) for axis in (0, 1))
    assert_close(by_row.prox(w, 1.0), w / jnp.linalg.norm(w, axis=1, keepdims=True))
    assert_close(by_column.prox(w.T, 1.0), by_row.prox(w, 1.0).T)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_neither_overflow_nor_underflow(scale):
    w = scale * jnp.array([[3.0, 4.0]])
    assert_close(jaxreg.group_lasso(1.0, group_axis=0).value(w), 5 * scale)
    for step in 1.0, jnp.ones((1, 2)):
        assert_close(jaxreg.group_lasso(scale, group_axis=0).prox(w, step), 0.8 * w)
        assert_close(jaxreg.unit_norm(group_axis=0).prox(w, step), np.array([[0.6, 0.8]]))


def test_vectors_are_skipped_unless_named():
    params = {"kernel": jnp.ones((1, 4)), "bias": jnp.ones(3)}
    assert jaxreg.group_lasso(1.0, group_axis=0).value(params) == 2
    assert jaxreg.group_lasso(1.0, group_axis=0, where="*").value(params) == 5
    assert jaxreg.group_lasso(1.0, group_axis=(), where="kernel").value(params) == 2
    with pytest.raises(ValueError, match="skips vectors"):
        jaxreg.group_lasso(1.0, group_axis=0).value(jnp.ones(3))


@pytest.mark.parametrize("axis", [2, -3, (0, -2), 0.5, None])
def test_a_bad_axis_is_named(axis):
    with pytest.raises(ValueError, match="group_axis"):
        jaxreg.max_norm(1.0, group_axis=axis).prox({"kernel": jnp.ones((2, 3))}, 1.0)


def test_bounds_in_the_wrong_order_are_refused():
    for make in jaxreg.box, lambda *bounds: jaxreg.min_max_norm(*bounds, group_axis=0):
        with pytest.raises(ValueError, match="lower must be at most upper"):
            make(2.0, 1.0)
        swept = jax.vmap(lambda a, make=make: make(a, 1.0).prox(jnp.ones((1, 1)), 1.0))
        np.testing.assert_array_equal(swept(jnp.array([0.5, 2.0])).ravel(), [1, np.nan])
