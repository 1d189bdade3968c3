import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from tests.support import assert_close, assert_equal, assert_independent, normal

ONES, X = jnp.ones(40_000), normal(16, 3)
LAYERS = pytest.mark.parametrize(
    ("layer", "variance"),
    [
        (jaxreg.nnx.Dropout, 0.25),
        (jaxreg.nnx.GaussianDropout, 0.25),
        (jaxreg.nnx.GaussianNoise, 0.2),
    ],
)


def network(rate):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(3, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        jaxreg.nnx.Dropout(rate, rngs=rngs),
        nnx.Linear(8, 1, rngs=rngs),
    )


@LAYERS
def test_layers_draw_afresh_and_switch_like_flax_dropout(layer, variance):
    rngs = nnx.Rngs(0)
    model, twin = layer(0.2, rngs=rngs), layer(0.2, rngs=rngs)
    call = nnx.jit(lambda model: model(ONES))
    draws = [call(model), call(model), call(twin), layer(0.2)(ONES, rngs=jax.random.key(1))]
    assert_independent(*draws)
    assert_close(np.var(draws, 1), np.full(4, variance), 0.04)
    assert_equal(nnx.view(model, deterministic=True)(ONES), ONES)
    model.eval()
    assert_equal(model(ONES), ONES)
    assert model(ONES, deterministic=False).var() > 0
    with pytest.raises(ValueError, match="needs rngs="):
        layer(0.2)(ONES)
    with pytest.raises(ValueError, match="must be"):
        layer(-1)


def test_a_new_rate_compiles_nothing():
    traces, layer = [], jaxreg.nnx.Dropout(0.0, shared_axes=1, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: traces.append(1) or layer(X))
    assert_equal(call(layer), X)
    layer.rate[...] = 1.0
    assert not call(layer).any()
    assert len(traces) == 1


@pytest.mark.slow
def test_rates_sweep_through_fit():
    def run(hyper, key):
        apply_fn, params = jaxreg.nnx.functional(network(hyper["rate"]))

        def loss(params, batch, key):
            return jnp.mean((apply_fn(params, batch[0], key) - batch[1]) ** 2)

        return jaxreg.fit(loss, params, optax.sgd(0.1), (X, X[:, :1]), key=key, steps=20).history

    swept = jaxreg.sweep(run, jaxreg.grid(rate=[0.0, 0.5]), key=0).outputs["loss"]
    assert_close(swept[1], run({"rate": 0.5}, 0)["loss"], 1e-4)
    assert swept[0, -1] < swept[1, -1]


def test_a_rate_is_never_trained_or_penalized():
    model = network(0.5)
    assert "rate" not in str(nnx.grad(lambda model: model(X).sum())(model))
    state = jaxreg.l1(10.0).prox(nnx.state(model), 1.0)
    assert state["layers"][2]["rate"][...] == 0.5


@pytest.mark.slow
def test_functional_turns_on_dropout_alone_and_leaves_the_model_be():
    model = network(0.5)
    model(X)
    before = jax.tree.leaves(nnx.state(model, (nnx.BatchStat, nnx.RngCount)))
    apply_fn, params = jaxreg.nnx.functional(model)
    found = jaxreg.monte_carlo_dropout(apply_fn, params, X, key=0, samples=4000)
    assert (abs(found.mean - found.weight_scaled) < 4 * found.stderr).all()
    assert jaxreg.checks.dropout(apply_fn, params, X, X[:, 0], key=0).holds
    assert_equal(nnx.state(model, (nnx.BatchStat, nnx.RngCount)), before)
    model.eval()
    assert_close(found.weight_scaled, model(X))


def test_functional_gives_each_of_flaxs_layers_its_own_masks_stacked_or_not():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = (nnx.Dropout(0.5, rngs=rngs) for _ in range(2))
            keys = jax.random.split(rngs())
            self.stack = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(keys)

        def __call__(self, x):
            return [self.first(x), self.second(x), *nnx.vmap(lambda layer: layer(x))(self.stack)]

    apply_fn, params = jaxreg.nnx.functional(Model(nnx.Rngs(0)))
    assert_independent(*apply_fn(params, ONES, 0), *apply_fn(params, ONES, 1))
    assert_equal(apply_fn(params, ONES, 0), apply_fn(params, ONES, 0))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15 on")
def test_importing_jaxreg_leaves_slow_and_optional_libraries_for_their_first_use():
    names = {"orbax.checkpoint", "pandas", "psutil", "scipy.stats", "tqdm"}
    code = f"import sys, jaxreg; print({names} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_importing_jaxreg_does_not_import_flax():
    code = "import sys, jaxreg; print('flax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
