"""Compiled for an H100: how many kernels a step launches, and how often the host must wait."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxreg
from bench import h100
from bench.catalogue import CATALOGUE, PENALTIES, inputs_for
from tests.support import descend, init_mlp, normal, squared_loss

pytest.importorskip("jax_plugins.xla_cuda13")
DATA = normal(200, 8), normal(200, 4)


def cost(function, *args, donated=0):
    with jax.default_matmul_precision("default"):
        return h100.cost(h100.compiled(function, *args, donated=donated))


def step_cost(optimizer, params):
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return cost(step, params, optimizer.init(params), params, donated=2)


def test_the_model_counts_bytes_rounds_and_waits():
    x = jax.ShapeDtypeStruct((2**24,), jnp.float32)
    one = cost(lambda x: 2 * x, x)
    assert (one.kernels, one.waits) == (1, 0)
    assert one.seconds == pytest.approx(2e-6 + 8 * 2**24 / 3.35e12, rel=0.02)
    repeated = cost(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: 2 * x, x), x, donated=1)
    assert repeated.waits == 0
    assert repeated.kernel_seconds == pytest.approx(50 * one.kernel_seconds, rel=0.02)
    assert cost(lambda x: jax.lax.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x), x).waits == 5
    assert cost(lambda x: jax.lax.cond(x[0] > 1, jnp.sort, jnp.cumsum, x), x).waits == 1


@pytest.mark.parametrize(
    ("name", "kernels", "waits"),
    [("group_lasso", 22, 0), ("max_norm", 18, 0), ("l1_ball", 45, 5), ("top_k", 75, 5)],
)
def test_a_proximal_step(name, kernels, waits):
    params = {"a": jnp.zeros((512, 300)), "b": jnp.zeros((200, 1024))}
    found = step_cost(jaxreg.prox_adam(0.1, PENALTIES[name](0.1)), params)
    assert found.waits == waits
    assert found.kernels <= kernels


def test_layers_of_one_shape_share_the_kernels_of_an_l1_step():
    params = [jnp.zeros((300, 300))] * 12
    ours = step_cost(jaxreg.prox_adam(0.1, jaxreg.l1(0.1)), params)
    assert ours.waits == 0
    assert ours.kernels <= 2 * step_cost(optax.adamw(0.1), params).kernels


@pytest.mark.parametrize("name", ["k_sparse", "mixup", "label_noise"])
def test_work_on_a_batch_never_waits(name):
    assert cost(CATALOGUE[name].call, 0.1, inputs_for(12, 9, 8)).waits == 0


def fitted(rate, params, data, **options):
    optimizer = optax.adamw(rate)
    return jaxreg.fit(squared_loss, params, optimizer, data, key=0, batch_size=16, **options)


def test_a_step_of_fit_launches_hardly_more_than_a_plain_one():
    def plain(rate, params, data):
        return descend(optax.adamw(rate), lambda p: squared_loss(p, data), params, 1000)

    args = jnp.zeros(8), init_mlp(8, 16, 4), DATA
    ours = cost(jax.vmap(lambda *a: fitted(*a, steps=1000), (0, None, None)), *args)
    assert ours.waits == 0
    # It also gathers a batch, and records the loss.
    assert ours.kernels <= cost(jax.vmap(plain, (0, None, None)), *args).kernels + 4 * 1000


@pytest.mark.slow
def test_validation_waits_once_for_each_evaluation_at_most():
    def run(params, data):
        options = {"validation": data, "metric_fn": squared_loss, "eval_every": 100}
        return fitted(0.1, params, data, steps=450, **options)

    assert cost(run, init_mlp(8, 4), DATA).waits <= 5


@pytest.mark.slow
def test_the_demos_sweep_never_waits():
    run = runpy.run_path(str(Path(__file__).parents[2] / "notebooks/quickstart.py"))["run"]
    data = jnp.zeros((1347, 64)), jnp.zeros(1347, int)
    hyper = jaxreg.grid(l1=[0, 1e-3], eta=[0, 1e-4])
    assert (
        cost(jax.vmap(run, (0, None, None, None)), hyper, jax.random.key(0), data, data).waits == 0
    )
