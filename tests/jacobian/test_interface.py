import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxreg
from tests.compilations import compilations
from tests.support import assert_close, brute_force_norms, init_mlp, mlp, normal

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


def test_an_eager_call_on_a_linen_model_only_traces_the_model_again():
    traces = []

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            traces.append(None)
            return nn.Dense(2)(x)

    model, doubled = Model(), 2 * X
    params = model.init(jax.random.key(0), X)
    jaxreg.jacobian_penalty(model.apply, params, X, 0.1)
    traces.clear()
    with compilations() as compiled:
        jaxreg.jacobian_penalty(model.apply, params, doubled, 0.2)
    assert len(traces) == 1 and not compiled


def test_narrow_floats_are_squared_in_float32(strict):
    x = jnp.full((2, 4), 200, jnp.float16)
    norms = jaxreg.jacobian_norms(lambda w, x: x @ w, jnp.zeros(4, jnp.float16), x)
    assert norms.tolist() == [160_000] * 2


def test_probes_need_a_key():
    with pytest.raises(ValueError, match="pass key="):
        jaxreg.jacobian_penalty(mlp, PARAMS, X, 1.0, probes=2)


def test_each_example_and_each_probe_has_signs_of_its_own():
    """With two equal outputs, one probe of one example gives 0 or 4, and their mean is 2."""

    def estimate(rows, probes):
        model = lambda w, x: jnp.stack([w * x] * 2, axis=1)  # noqa: E731
        return jaxreg.jacobian_penalty(model, 1.0, jnp.ones(rows), 1.0, probes=probes, key=0)

    assert estimate(1, 1) in (0, 4)
    for rows, probes in [(2500, 1), (1, 2500), (50, 50)]:
        assert estimate(rows, probes) == pytest.approx(2, abs=4 * 2 / 50)


@pytest.mark.parametrize("model", [lambda p, x: mlp(p, x).sum(), lambda p, x: mlp(p, x).T])
def test_outputs_must_be_batched(model):
    with pytest.raises(ValueError, match="one row for each of the 6 examples"):
        jaxreg.jacobian_norms(model, PARAMS, X)


def test_the_routes_count_the_work():
    routes = jaxreg.jacobian_routes(mlp, init_mlp(40, 80, 30), normal(6, 40), where="*/kernel")
    first = routes.leaves["0/kernel"]
    assert (first.shape, first.route) == ((40, 80), "gram")
    assert first.multiply_adds == 6 * (40 + 30 * 80)  # ‖a‖² once and ‖g‖² for each output.
    assert routes.shared_multiply_adds == 6 * (40 * 80 + 30 * 30 * 80)
    assert (routes.backward_passes, routes.chunks) == (6 * 30, 1)
    assert "0/kernel         40×80  gram          14.6 k" in str(routes)

    general = jaxreg.jacobian_routes(lambda w, x: x @ jnp.tanh(w), normal(4, 5), X, probes=2)
    assert general.leaves[""][1:] == ("general", 6 * 2 * 2 * 20, 6 * 2 * 20, "no rule for its mul")
