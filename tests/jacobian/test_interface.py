import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.support import assert_close, brute_force_norms, init_mlp, mlp, normal, temporary_bytes

PARAMS, X = init_mlp(4, 8, 3), normal(6, 4)


def test_the_linear_closed_form(strict):
    penalty = jaxreg.jacobian_penalty(mlp, init_mlp(4, 3), X, 0.1)
    assert_close(penalty, 0.1 * 3 * (jnp.mean(jnp.sum(X**2, axis=1)) + 1))


def test_where_picks_the_weights_of_the_norm():
    def with_kernel(kernel, x):
        return mlp([{**PARAMS[0], "kernel": kernel}, PARAMS[1]], x)

    expected = brute_force_norms(with_kernel, PARAMS[0]["kernel"], X)
    assert_close(jaxreg.jacobian_norms(mlp, PARAMS, X, where="0/kernel"), expected)


def test_pytree_inputs_and_integer_outputs():
    def model(params, inputs):
        outputs = mlp(params, inputs["x"] * inputs["keep"][:, None])
        return outputs, outputs.argmax(-1)

    keep = jnp.arange(6) % 2
    norms = jaxreg.jacobian_norms(model, PARAMS, {"x": X, "keep": keep})
    assert_close(norms, brute_force_norms(mlp, PARAMS, X * keep[:, None]))


def test_derivatives_for_inputs_and_closed_over_tracers_under_vmap():
    def total(norms):
        def function(scale, x):
            return norms(lambda params, x: mlp(params, scale * x), PARAMS, x).sum()

        return jax.jit(jax.vmap(jax.grad(function, (0, 1)), (0, None)))(jnp.array([0.5, 2.0]), X)

    assert_close(total(jaxreg.jacobian_norms), total(brute_force_norms), 1e-4)


def test_an_eager_call_on_a_linen_model_is_not_traced_again():
    traces = []

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            traces.append(None)
            return nn.Dense(2)(x)

    model = Model()
    params = model.init(jax.random.key(0), X)
    jaxreg.jacobian_penalty(model.apply, params, X, 0.1)
    traces.clear()
    jaxreg.jacobian_penalty(model.apply, params, 2 * X, 0.2)
    assert not traces


def test_narrow_floats_are_squared_in_float32(strict):
    x = jnp.full((2, 4), 200, jnp.float16)
    norms = jaxreg.jacobian_norms(lambda w, x: x @ w, jnp.zeros(4, jnp.float16), x)
    assert norms.tolist() == [160_000] * 2


def test_probes_are_unbiased():
    def estimate(seed):
        return jaxreg.jacobian_penalty(mlp, PARAMS, X, 1.0, probes=2, key=seed)

    estimates = jax.vmap(estimate)(jnp.arange(2000))
    error = estimates.mean() - brute_force_norms(mlp, PARAMS, X).mean()
    assert 0 < abs(error) < 4 * estimates.std() / 2000**0.5
    with pytest.raises(ValueError, match="pass key="):
        estimate(None)


@pytest.mark.parametrize("model", [lambda p, x: mlp(p, x).sum(), lambda p, x: mlp(p, x).T])
def test_outputs_must_be_batched(model):
    with pytest.raises(ValueError, match="one row for each of the 6 examples"):
        jaxreg.jacobian_norms(model, PARAMS, X)


def gradient_bytes(model, params, x):
    return temporary_bytes(
        jax.grad(lambda p, x: jaxreg.jacobian_penalty(model, p, x, 1.0)), params, x
    )


def test_dense_gradients_are_never_formed():
    assert gradient_bytes(mlp, init_mlp(784, 512, 512, 10), normal(128, 784)) < 64e6


def test_the_general_route_and_many_outputs_stay_bounded():
    # Formed at once, the per-example Jacobians would take 128 GB.
    assert gradient_bytes(lambda w, x: x @ jnp.tanh(w), normal(250, 1000), normal(128, 250)) < 1e9


def test_a_sharded_batch(shard_rows):
    params = jax.device_get(PARAMS)
    actual = jax.jit(jax.value_and_grad(lambda p, x: jaxreg.jacobian_penalty(mlp, p, x, 1.0)))(
        params, shard_rows(np.asarray(X))
    )
    expected = jax.value_and_grad(lambda p: brute_force_norms(mlp, p, np.asarray(X)).mean())(params)
    assert_close(actual, expected, 1e-4)


def test_inside_shard_map_replicas_do_not_share_gradients():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
    norms = jax.shard_map(
        lambda params, x: jaxreg.jacobian_norms(mlp, params, x),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("rows")),
        out_specs=jax.P("rows"),
    )
    assert_close(jax.jit(norms)(*jax.device_get((PARAMS, X))), brute_force_norms(mlp, PARAMS, X))
