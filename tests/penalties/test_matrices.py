import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.support import assert_close, normal


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (5, 5)])
def test_the_nuclear_prox_meets_its_optimality_condition(shape, float64):
    w = normal(*shape)
    v = jaxreg.nuclear_norm(3.0).prox(w, 0.6)
    subgradient = (w - v) / 1.8
    assert np.linalg.norm(subgradient, 2) <= 1 + 1e-12
    assert_close(jnp.vdot(subgradient, v), np.linalg.norm(v, "nuc"), 1e-12)
    assert 0 < np.linalg.matrix_rank(v, tol=1e-12) < min(shape)


@pytest.mark.parametrize("w", [np.eye(3, 4), np.ones((4, 3)), np.diag([2.0, 2.0, 0.1, 0.0])])
def test_derivatives_hold_where_singular_values_repeat_or_vanish(w, float64):
    penalty, change = jaxreg.nuclear_norm(0.5), normal(*w.shape)
    expected = (penalty.prox(w + 1e-6 * change, 1.0) - penalty.prox(w - 1e-6 * change, 1.0)) / 2e-6
    assert_close(jax.jvp(lambda w: penalty.prox(w, 1.0), (w,), (change,))[1], expected, 1e-6)
    gradient = jax.grad(penalty.value)(w)
    assert_close(jnp.vdot(gradient, w), penalty.value(w))
    assert np.linalg.matrix_rank(gradient, tol=1e-9) == np.linalg.matrix_rank(w)


def test_a_kernel_of_more_axes_says_how_it_is_a_matrix():
    w, plain = normal(2, 3, 4), jaxreg.nuclear_norm(1.0)
    stacked = jaxreg.nuclear_norm(1.0, stack_axis=1)
    assert_close(stacked.prox(w, 1.0), jax.vmap(plain.prox, (1, None), 1)(w, 1.0))
    channels = jaxreg.nuclear_norm(1.0, group_axis=-1)
    assert_close(channels.prox(w, 1.0), plain.prox(w.reshape(6, 4), 1.0).reshape(w.shape))
    with pytest.raises(ValueError, match=r"no matrix.*group_axis"):
        plain.value(w)


def test_the_nuclear_prox_refuses_a_step_for_each_coordinate():
    with pytest.raises(ValueError, match="one step for each leaf"):
        jaxreg.nuclear_norm(1.0).prox(normal(2, 2), jnp.ones((2, 2)))


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonality_is_its_formula(shape):
    def gram(w):
        return 0.5 * jnp.sum((w.T @ w - jnp.eye(shape[1])) ** 2)

    def cosine(w):
        units = w / jnp.linalg.norm(w, axis=0)
        return 0.5 * jnp.mean(abs(units.T @ units)[np.triu_indices(shape[1], 1)])

    for formula in gram, cosine:
        value = jaxreg.orthogonality(0.5, group_axis=-1, form=formula.__name__).value
        assert_close(*(jax.jit(jax.value_and_grad(f))(normal(*shape)) for f in (value, formula)))
        assert np.isfinite(jax.grad(value)(jnp.zeros(shape))).all()


def test_orthogonality_has_no_prox():
    with pytest.raises(ValueError, match=r"no prox.*add_penalty"):
        jaxreg.prox_sgd(0.1, jaxreg.orthogonality(1.0, group_axis=0))
