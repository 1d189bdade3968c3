"""What the `add_*` links compute."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxreg
from tests.support import assert_close, brute_force_norms, mlp
from tests.transforms.links import PARAMS, X, Y


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("link", "penalty"),
    [
        (jaxreg.add_penalty(jaxreg.l2(0.3)), lambda p: 0.15 * optax.tree.vdot(p, p)),
        (
            jaxreg.add_jacobian_penalty(mlp, 0.3),
            lambda p: 0.3 * brute_force_norms(mlp, p, X).mean(),
        ),
        (
            jaxreg.add_gauss_newton_penalty(mlp, 0.3, loss=optax.l2_loss),
            lambda p: 0.15 * brute_force_norms(mlp, p, X).mean(),
        ),
        (
            jaxreg.add_input_jacobian_penalty(mlp, 0.3),
            lambda p: 0.3 * brute_force_norms(lambda x, p: mlp(p, x), X, p).mean(),
        ),
        (
            jaxreg.add_loss_gradient_penalty(mlp, 0.3),
            lambda p: (
                0.3 * brute_force_norms(lambda p, x: ((mlp(p, x) - Y) ** 2).sum(1), p, X).mean()
            ),
        ),
    ],
)
def test_a_link_adds_the_gradient_of_its_penalty(link, penalty, strict):
    updates, _ = link.update(PARAMS, link.init(PARAMS), PARAMS, inputs=X, targets=Y)
    assert_close(updates, optax.tree.add(PARAMS, jax.grad(penalty)(PARAMS)))


def test_the_jacobian_gradient_reaches_unselected_leaves():
    link, zeros = jaxreg.add_jacobian_penalty(mlp, 1.0, where="0/*"), optax.tree.zeros_like(PARAMS)
    updates, _ = link.update(zeros, link.init(PARAMS), PARAMS, inputs=X)
    assert (updates[1]["kernel"] != 0).all()


def test_a_link_draws_new_probes_at_each_step_and_they_average_out():
    link, zeros = (
        jaxreg.add_jacobian_penalty(mlp, 1.0, probes=1, key=0),
        optax.tree.zeros_like(PARAMS),
    )

    def step(state, _):
        updates, state = link.update(zeros, state, PARAMS, inputs=X)
        return state, updates[0]["kernel"]

    _, draws = jax.lax.scan(step, link.init(PARAMS), length=2000)
    exact = jax.grad(lambda p: brute_force_norms(mlp, p, X).mean())(PARAMS)[0]["kernel"]
    errors = draws.std(axis=0) / 2000**0.5
    assert (jnp.abs(draws.mean(axis=0) - exact) < 4.5 * errors).all()
    assert errors.max() < 0.05 * jnp.abs(exact).max()


def test_fit_hands_the_targets_to_a_link():
    def loss(params, batch, key=None):
        return jnp.mean((mlp(params, batch[0]) - batch[1]) ** 2)

    def penalized(params, batch, key):
        return loss(params, batch) + jaxreg.loss_gradient_penalty(mlp, params, *batch, 0.01)

    linked = optax.chain(jaxreg.add_loss_gradient_penalty(mlp, 0.01), optax.sgd(0.1))
    results = (
        jaxreg.fit(function, PARAMS, optimizer, (X, Y), key=0, steps=5, batch_size=4).params
        for function, optimizer in [(loss, linked), (penalized, optax.sgd(0.1))]
    )
    assert_close(*results)


def test_gradient_noise_has_the_scheduled_variance():
    optimizer = optax.chain(jaxreg.add_gradient_noise(4.0, key=0, decay=0.55), optax.sgd(0.1))
    zeros = jnp.zeros(100_000)
    state = optimizer.init(zeros)
    for t in (1, 2, 3):
        updates, state = optimizer.update(zeros, state)
        assert updates.std() == pytest.approx(0.2 / t**0.275, rel=0.01)


def test_gradient_noise_is_independent_across_partitions():
    zeros = {"a": jnp.zeros(9), "b": jnp.zeros(9)}
    link = jaxreg.add_gradient_noise(1.0, key=0)
    split = optax.partition({"a": link, "b": link}, {"a": "a", "b": "b"})
    updates, _ = split.update(zeros, split.init(zeros))
    assert (updates["a"] != updates["b"]).all()
