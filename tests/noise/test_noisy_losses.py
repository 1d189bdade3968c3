import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxreg
from tests.support import assert_close, init_mlp, mlp, normal, squared_loss, temporary_bytes

X, Y = normal(6, 3), normal(6, 2)
OPTIONS = [
    {"samples": 3},
    {"antithetic": True},
    {"per_example": True},
    {"layerwise": True},
    {"samples": 2, "antithetic": True, "per_example": True, "layerwise": True},
]


def over_keys(function, number=4000):
    return jax.jit(jax.vmap(function))(jnp.arange(number))


def assert_same_mean(a, b):
    stderr = np.hypot(a.std(0), b.std(0)) / len(a) ** 0.5
    assert (abs(a.mean(0) - b.mean(0)) <= 4 * stderr + 1e-6).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", OPTIONS)
def test_every_option_keeps_the_closed_form_of_a_linear_model(options):
    def loss(w, batch, key):
        return jnp.mean(jnp.sum((batch[0] @ w["a"]["w"] + w["b"]["w"] - batch[1]) ** 2, 1))

    w = {"a": {"w": normal(3, 2)}, "b": {"w": normal(2)}}
    slope = 2 * (jnp.sum(X**2, 1).mean() + 1)

    def noisy(variance, key):
        return jaxreg.with_weight_noise(loss, variance, **options)(w, (X, Y), key)

    values, slopes = over_keys(lambda key: jax.value_and_grad(noisy)(0.5, key))
    assert_same_mean(values, np.full(4000, loss(w, (X, Y), None) + 0.5 * slope))
    assert_same_mean(slopes, np.full(4000, slope))
    assert_close([noisy(0.0, 0), noisy(0.5, None)], [loss(w, (X, Y), None)] * 2)
    assert np.isnan(jax.jit(noisy)(-1.0, 0))


def test_samples_pairs_and_examples_each_cut_the_variance():
    def variance(**options):
        loss = jaxreg.with_weight_noise(lambda w, x, key: jnp.mean(x @ w), 1.0, **options)
        return float(over_keys(lambda key: loss(jnp.ones(1), jnp.ones((8, 1)), key)).var())

    found = variance(), variance(samples=4), variance(per_example=True)
    assert found == pytest.approx((1, 1 / 4, 1 / 8), rel=0.1)
    assert variance(antithetic=True) < 1e-12


def tied(params, x):
    return jnp.tanh(x @ params[0]["kernel"]) @ params[0]["kernel"].T[:, :2] + params[1]["bias"]


def sequence(params, x):
    return mlp(params, jnp.stack([x, -2 * x], 1)).sum(1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [mlp, tied, sequence])
def test_own_noise_has_the_expected_loss_and_gradient_of_shared_noise(model):
    def loss(params, batch, key):
        return jnp.mean((model(params, batch[0]) - batch[1]) ** 2)

    def draws(**options):
        both = jax.value_and_grad(jaxreg.with_weight_noise(loss, 0.2, **options))
        return over_keys(lambda key: ravel_pytree(both(init_mlp(3, 4, 2), (X, Y), key))[0], 20_000)

    assert_same_mean(draws(per_example=True), draws())


def test_own_noise_on_dense_layers_holds_no_copy_of_the_weights_per_example(on_cpu):
    model = eqx.nn.MLP(512, 2, 512, 1, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_array)

    def loss(params, batch, key):
        return jnp.mean(jax.vmap(eqx.combine(params, rest))(batch) ** 2)

    gradient = jax.jit(jax.grad(jaxreg.with_weight_noise(loss, 0.1, per_example=True)))
    program = gradient.lower(params, normal(64, 512), 0).compile()
    assert program.cost_analysis()["transcendentals"] < 512 * 512


@pytest.mark.slow
def test_own_noise_on_a_sharded_batch(shard_rows):
    both = jax.value_and_grad(jaxreg.with_weight_noise(squared_loss, 0.1, per_example=True))
    sharded = jax.jit(both)(init_mlp(3, 4, 2), (shard_rows(X), shard_rows(Y)), 0)
    assert_close(sharded, both(init_mlp(3, 4, 2), (X, Y), 0))


@pytest.mark.slow
def test_layerwise_noise_moves_one_layer_with_the_variance_of_all():
    def variances(params, batch, key):
        return jnp.array([[layer["kernel"].var(), layer["bias"].var()] for layer in params])

    zeros = optax.tree.zeros_like(init_mlp(900, 900, 900, 900))
    loss = jaxreg.with_weight_noise(variances, 1.0, layerwise=True)
    found = np.array([loss(zeros, None, key) for key in range(12)])
    assert ((found > 0).sum(1) == 1).all() and (found > 0).any(0).all()
    assert_close(found.max(1), np.full((12, 2), 3), 0.15)
    evened = jaxreg.with_weight_noise(variances, 1.0, layerwise=True, samples=3)
    assert_close(evened(zeros, None, 0), np.ones((3, 2)), 0.15)


@pytest.mark.parametrize("options", [{"samples": 400}, {"per_example": True}])
def test_each_draw_gives_the_inner_loss_its_own_key(options):
    def loss(w, batch, key):
        return w**2 * jax.random.normal(key)

    noisy = jaxreg.with_weight_noise(loss, 1.0, **options)
    assert over_keys(lambda key: noisy(0.0, jnp.ones(400), key), 200).std() < 0.12


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", OPTIONS[:3])
def test_fit_still_sees_a_column_meet_a_vector(options):
    loss = jaxreg.with_weight_noise(squared_loss, 0.01, **options)
    with pytest.raises(ValueError, match="meets a vector of shape"):
        jaxreg.fit(loss, init_mlp(3, 1), optax.sgd(0.1), (X, Y[:, 0]), key=0, steps=3)


@pytest.mark.parametrize("options", [{}, {"samples": 2, "antithetic": True}])
def test_input_noise_on_a_linear_model_is_ridge(options):
    def loss(w, batch, key):
        return jnp.mean(jnp.sum((batch[0]["x"] @ w + batch[0]["offset"] - batch[1]) ** 2, 1))

    w, batch = normal(3, 2), ({"x": X, "offset": Y}, Y)
    noisy = jaxreg.with_input_noise(loss, 0.5, where="x", **options)
    exact = loss(w, batch, None) + 0.5 * jnp.sum(w**2)
    assert_same_mean(over_keys(lambda key: noisy(w, batch, key)), np.full(4000, exact))


def test_memory_does_not_grow_with_the_samples(on_cpu):
    def bytes_for(samples):
        loss = jaxreg.with_weight_noise(squared_loss, 0.1, samples=samples)
        return temporary_bytes(jax.grad(loss), init_mlp(256, 256), (normal(256, 256),) * 2, 0)

    assert bytes_for(4096) < 1.5 * bytes_for(256)


def test_bad_arguments():
    with pytest.raises(ValueError, match="samples must be"):
        jaxreg.with_weight_noise(squared_loss, 0.1, samples=0)
    with pytest.raises(ValueError, match=r"needs a batch \(inputs, targets\)"):
        jaxreg.with_input_noise(squared_loss, 0.1)(0.0, X, 0)
    with pytest.raises(ValueError, match="one scalar"):
        jaxreg.with_weight_noise(lambda w, x, key: w * x, 0.1, per_example=True)(1.0, X, 0)
