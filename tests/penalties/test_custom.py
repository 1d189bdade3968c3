import jax
import jax.numpy as jnp
import optax
import pytest

import jaxreg
from tests.support import assert_close, descend, normal

W, CURVATURE = normal(3, 3), jnp.exp(normal(3, 3, seed=1))


def soft(w, step):
    return jnp.sign(w) * jnp.maximum(abs(w) - step, 0)


def minimum(penalty):
    optimizer = jaxreg.prox_adam(optax.cosine_decay_schedule(0.1, 1500), penalty)
    return descend(optimizer, lambda w: jnp.sum(CURVATURE * (w - W) ** 2) / 2, 0 * W, 1500)


@pytest.mark.parametrize("elementwise", [False, True])
def test_an_own_penalty_reaches_its_optimum_under_adam(elementwise):
    penalty = jaxreg.custom_penalty(0.5, jnp.abs, soft, elementwise=elementwise)
    assert_close(penalty.value(W), 0.5 * abs(W).sum())
    assert_close(minimum(penalty), soft(W, 0.5 / CURVATURE))


def test_an_own_constraint_reaches_its_optimum_under_adam():
    symmetric, weighted = jaxreg.custom_constraint(lambda w: (w + w.T) / 2), CURVATURE * W
    assert_close(minimum(symmetric), (weighted + weighted.T) / (CURVATURE + CURVATURE.T))
    assert (symmetric.value(W), symmetric.value(W + W.T)) == (jnp.inf, 0)


def test_formulas_are_told_apart_and_strengths_sweep():
    sizes, squares = (jaxreg.custom_penalty(1.0, f) for f in (jnp.abs, jnp.square))
    assert (sizes.value(jnp.full(1, 3.0)), squares.value(jnp.full(1, 3.0))) == (3, 9)
    swept = jax.vmap(lambda a: jaxreg.custom_penalty(a, jnp.abs, soft).prox(W, 0.5))
    assert_close(swept(jnp.array([0.0, 1.0])), jnp.stack([W, soft(W, 0.5)]))


def test_a_formula_that_reads_a_rebound_variable_is_not_stale():
    def power(w):
        return w**exponent

    values = []
    for exponent in 1, 2:  # noqa: B007
        values.append(jaxreg.custom_penalty(1.0, power).value(jnp.full(1, 3.0)))
    assert values == [3, 9]


def test_misuse_is_named():
    with pytest.raises(ValueError, match="no prox"):
        jaxreg.custom_penalty(1.0, jnp.abs).prox(W, 1.0)
    with pytest.raises(ValueError, match="one step for each leaf"):
        jaxreg.custom_penalty(1.0, jnp.abs, soft).prox(W, CURVATURE)
    with pytest.raises(ValueError, match=r"projection returned shape \(\)"):
        jaxreg.custom_constraint(jnp.sum).prox(W, 1.0)
    with pytest.raises(ValueError, match="value must be a function"):
        jaxreg.custom_penalty(1.0, 2.0)
