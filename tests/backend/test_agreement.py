"""The code that is tuned for a CPU and the code that a GPU runs give the same results."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from bench.catalogue import CATALOGUE, PENALTIES, inputs_for
from jaxreg._backend.platform import as_on_gpu
from tests.support import (
    assert_close,
    assert_equal,
    descend,
    init_mlp,
    normal,
    squared_loss,
    temporary_bytes,
)

LARGE = {"a": 0.05 * normal(521, 256), "b": 0.05 * normal(2, 180, 200), "c": normal(4, 3)}


def both_ways(function, *args):
    with as_on_gpu():
        plain = jax.jit(function)(*args)
    return jax.jit(function)(*args), plain


def stepped(name, number, params):
    optimizer = jaxreg.prox_adam(0.01, PENALTIES[name](number))
    return descend(
        optimizer, lambda p: sum(jnp.cos(9 * w + 1).sum() for w in p.values()), params, 3
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["max_norm", "min_max_norm", "l2_ball", "top_k", "group_lasso"])
def test_proximal_steps_on_large_leaves(name):
    assert_close(*both_ways(lambda params: stepped(name, 0.3, params), LARGE))


@pytest.mark.slow
def test_derivatives_of_proximal_steps_on_large_leaves():
    def total(number):
        return sum(jnp.sum(w * w) for w in stepped("l1_ball", number, LARGE).values())

    assert_close(*both_ways(jax.vmap(jax.value_and_grad(total)), jnp.array([1.0, 3.0])), 1e-4)


@pytest.mark.parametrize("name", ["group_lasso", "max_norm", "l1_ball"])
def test_a_proximal_step_stores_less_than_a_copy_of_the_weights(name, on_cpu):
    optimizer, w = jaxreg.prox_adam(0.01, PENALTIES[name](0.3)), normal(600, 500)

    def step(w, state, gradient):
        return optimizer.update(gradient, state, w)

    assert temporary_bytes(step, w, optimizer.init(w), w) < 0.6 * w.nbytes


@pytest.mark.parametrize("length", [8, 37])
def test_k_sparse_with_ties_and_extremes(length):
    x = jnp.round(2 * normal(40, length)).at[0, :4].set(jnp.array([jnp.inf, -jnp.inf, 3e38, -3e38]))
    x = jnp.concatenate([x, normal(40, length), 1 + 2.0**-23 * x[1:]])
    sparse = jax.vmap(jaxreg.k_sparse, (None, 0))
    assert_equal(*both_ways(sparse, x, jnp.arange(length + 1)))


def test_many_small_leaves():
    params = {f"{i}": normal(3, 2, seed=i) for i in range(70)}
    assert_close(*both_ways(lambda params: stepped("l1", 0.3, params), params))


def test_smoothed_cross_entropy_of_many_classes():
    logits = normal(48, 50_000).at[:, :9].set(-jnp.inf)
    loss = jax.value_and_grad(lambda x: jaxreg.smoothed_cross_entropy(x, 9 + np.arange(48), 0.1))
    assert_close(*both_ways(loss, logits))


@pytest.mark.parametrize("patience", [None, 1])
def test_a_fit_whose_last_evaluation_comes_early(patience):
    data = normal(20, 4), normal(20, 1)
    options = {"validation": data, "metric_fn": squared_loss, "eval_every": 4, "patience": patience}

    def fitted(params):
        optimizer = optax.adam(0.1)
        return jaxreg.fit(
            squared_loss, params, optimizer, data, key=0, steps=10, batch_size=6, **options
        )

    assert_close(*both_ways(fitted, init_mlp(4, 3, 1)))


@pytest.mark.slow
def test_the_jacobian_penalty_of_convolutions():
    layers = [nn.Conv(4, (3, 2), 2), nn.tanh, nn.Conv(4, (2, 2), feature_group_count=4)]
    model, x = nn.Sequential(layers), normal(3, 4, 4, 2)
    penalty = jax.value_and_grad(lambda p: jaxreg.jacobian_penalty(model.apply, p, x, 1.0))
    assert_close(*both_ways(penalty, model.init(jax.random.key(0), x)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["linear.lasso", "prox_adam with top_k", "sparsity", "l1_ball"])
def test_other_functions(name):
    assert_close(*both_ways(CATALOGUE[name].call, 0.01, inputs_for(8, 9, 8)), atol=1e-5)
