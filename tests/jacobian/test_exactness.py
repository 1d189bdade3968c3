"""Values and gradients against the whole Jacobian, and the route that each model takes."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg
from jaxreg._core.leaves import Leaves
from jaxreg.jacobian import engine
from jaxreg.jacobian.pullback import Pullback
from tests.support import assert_close, brute_force_norms, normal

tanh = jnp.tanh


def assert_exact(apply_fn, params, inputs, rtol=1e-10):
    def with_gradients(norms):
        def weighted(params):
            values = norms(apply_fn, params, inputs)
            return values @ jnp.arange(1.0, len(values) + 1), values

        return jax.jit(jax.grad(weighted, has_aux=True))(params)

    (gradients, norms), expected = map(with_gradients, (jaxreg.jacobian_norms, brute_force_norms))
    assert_close(norms, expected[1], rtol)
    assert_close(gradients, expected[0], rtol, atol=rtol * float(expected[1].max()))


def routes(apply_fn, params, inputs):
    """Whether the model counts as mixing examples, and how many leaves take the Gram route."""
    selected = Leaves.of(params).trainable
    jacobian = engine.Jacobian(apply_fn, params, inputs, selected)
    pullback = Pullback.of(jacobian.program, jacobian.selected, jacobian.width)
    return jacobian.mixes_examples, len(pullback.gram_routes)


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


def scanned(w, x):
    return jax.lax.scan(lambda h, step: (tanh(h @ w + step), None), 0 * x[:, 0], x.swapaxes(0, 1))[
        0
    ]


def branched(w, x):
    return jax.lax.cond(w.sum() > 0, lambda: tanh(x @ w), lambda: jnp.sin(x @ w.T))


# Each is model(w, x) for w of shape (12, 12) and x of shape (batch, 2, 12).
GRAM = {
    "dense": lambda w, x: tanh(x[:, 0] @ w),
    "sequence": lambda w, x: tanh(x @ w).sum(1),
    "transposed": lambda w, x: tanh(x @ w.T),
    "weight on the left": lambda w, x: jax.vmap(lambda row: tanh(w @ row.T))(x),
    "merged rows": lambda w, x: tanh(x.reshape(-1, 12) @ w).reshape(len(x), -1),
    "reshaped weight": lambda w, x: tanh(jnp.einsum("bti,ihd->bthd", x, w.reshape(12, 3, 4))),
    "two contracted axes": lambda w, x: tanh(jnp.einsum("bti,ito->bo", x, w.reshape(12, 2, 6))),
    "stacked matrices": lambda w, x: tanh(jnp.einsum("bti,tio->bto", x, w.reshape(2, 12, 6))),
    "reused": lambda w, x: tanh(tanh(x @ w) @ w),
    "tied transpose": lambda w, x: tanh(tanh(x @ w) @ w.T),
    "jit twice": lambda w, x: functools.reduce(jax.jit(lambda h, w: tanh(h @ w)), [w, w], x),
    "remat": jax.checkpoint(lambda w, x: jax.nn.gelu(x @ w)),
    "custom derivatives": lambda w, x: cube(jax.nn.relu(x @ w)) + jax.nn.softplus(x),
    "pytree output": lambda w, x: {"a": tanh(x @ w), "b": (x @ w).sum((1, 2))},
    "squeezed output": lambda w, x: tanh(x @ w).sum((1, 2), keepdims=True).squeeze(),
    "along features": lambda w, x: jnp.sort(jnp.cumsum(jnp.roll(tanh(x @ w), 1, -1), -1))[
        ..., ::-2
    ],
    "writes": lambda w, x: jnp.pad(tanh(x @ w).at[:, 0].set(1.0), [(0, 0), (1, 0), (0, 0)]),
    "broadcast token": lambda w, x: tanh(jnp.hstack([jnp.ones((len(x), 1, 12)), x]) @ w),
    "dynamic index": lambda w, x: tanh(x @ w)[:, jnp.argmax(jnp.arange(2))],
    "unused statistics": lambda w, x: (tanh(x @ w), x.mean(0))[0],
}
GENERAL = {
    "elementwise": lambda w, x: tanh(x[:, 0, :, None] * w).sum(1),
    "function of the weight": lambda w, x: tanh(x @ (w / jnp.linalg.norm(w))),
    "product and row": lambda w, x: tanh(x @ w + w[0]),
    "weight times itself": lambda w, x: tanh(x @ (w @ w)),
    "two reshapes": lambda w, x: tanh(x @ w) @ w.reshape(6, 24).T[:12],
    "stopped copy": lambda w, x: tanh(x @ w) @ jax.lax.stop_gradient(w),
    "long sequence": lambda w, x: tanh(jnp.tile(x, (1, 9, 1)) @ w).sum(1),
    "embedding": lambda w, x: tanh(w[(x > 0).sum(-1) // 4]),
    "scan": scanned,
    "cond": branched,
    "unused": lambda w, x: x,
}
MIXING = {
    "batch norm": lambda w, x: jax.nn.standardize(x @ w, axis=0),
    "stopped mean": lambda w, x: tanh(x @ w - jax.lax.stop_gradient(x.mean(0))),
    "attention over rows": lambda w, x: jax.nn.softmax(x[:, 0] @ w @ x[:, 1].T) @ x[:, 0],
    "pairwise output": lambda w, x: tanh(x[:, 0] @ w @ x[:, 1].T),
    "running sum": lambda w, x: tanh(jnp.cumsum(x @ w, axis=0)),
    "reversed": lambda w, x: tanh(x @ w)[::-1],
    "rolled": lambda w, x: tanh(x @ w + jnp.roll(x, 1, 0)),
    "sorted": lambda w, x: tanh(jnp.sort(x, axis=0) @ w),
    "first row": lambda w, x: tanh((x - x[:1]) @ w),
    "scrambled": lambda w, x: tanh(x.reshape(2, len(x), 12).swapaxes(0, 1) @ w),
    "row number": lambda w, x: tanh(x @ w * jnp.arange(len(x))[:, None, None]),
    "row constants": lambda w, x: tanh(x @ w * np.arange(len(x))[:, None, None]),
    "fixed dropout": lambda w, x: (x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)) @ w,
    "divided by the batch": lambda w, x: tanh(x @ w) / len(x),
    "counted batch": lambda w, x: tanh(x @ w) / jnp.ones(len(x)).sum(),
    "fixed batch": lambda w, x: tanh(x.reshape(3, 24)[:, :12] @ w),
    "special batch of one": lambda w, x: tanh(x @ w) * (2.0 if len(x) == 1 else 1.0),
    "squeezed on the way": lambda w, x: jax.nn.softmax((x @ w)[..., :2].squeeze(), axis=1),
    "scan over rows": lambda w, x: jax.lax.scan(lambda h, r: (tanh(h + r @ w),) * 2, x[0], x)[1],
    "mean in a branch": lambda w, x: jax.lax.cond(w[0, 0] > 9, tanh, lambda h: h - h.mean(), x @ w),
    "gathered rows": lambda w, x: tanh(x @ w)[(x[:, 0, 0] > 0).astype(int)],
    "scattered rows": lambda w, x: tanh(x.at[(x[:, 0, 0] > 9).astype(int)].add(x) @ w),
    "shifted window": lambda w, x: nn.avg_pool((x @ w)[None], (3, 1), padding="SAME")[0],
}
MODELS = GRAM | GENERAL | MIXING


@pytest.mark.parametrize("name", MODELS)
def test_small_programs(name, float64):
    w, x = normal(12, 12) / 3, normal(3, 2, 12)
    assert_exact(MODELS[name], w, x)
    mixes, gram = routes(MODELS[name], w, x)
    assert mixes == (name in MIXING)
    assert mixes or gram == (name in GRAM)


@pytest.mark.parametrize("seed", range(8))
def test_random_compositions(seed, float64):
    rng = np.random.default_rng(seed)
    pool = ["transposed", "reused", "remat", "cond", "product and row", "rolled", "batch norm"]
    layers = [(MODELS[name], rng.integers(2)) for name in rng.choice(pool[: 5 + seed % 3], 3)]

    def model(weights, x):
        for layer, index in layers:
            x = x + layer(weights[index], x)
        return x[:, 0, :3]

    assert_exact(model, [normal(12, 12, seed=i) / 4 for i in (0, 1)], normal(3 + seed % 3, 2, 12))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ["reused", "running sum"])
def test_the_smallest_batches(name, batch, float64):
    assert_exact(MODELS[name], normal(12, 12) / 3, normal(batch, 2, 12))


@pytest.mark.parametrize("budget", [1, 2000, 12_000])
@pytest.mark.parametrize("name", ["product and row", "batch norm"])
def test_chunks_that_do_not_divide_evenly(name, budget, float64, monkeypatch):
    monkeypatch.setattr(engine, "_CHUNK_ELEMENTS", budget)
    assert_exact(lambda w, x: MODELS[name](w, x)[:, 0, :7], normal(12, 12) / 3, normal(11, 2, 12))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(3, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.GroupNorm(1)(x), (2, 2))
        return nn.Dense(2)(x.reshape(len(x), -1))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(5, 16)(tokens)
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return nn.Dense(3)(nn.gelu(x).mean(1))


@pytest.mark.parametrize(
    ("model", "inputs", "gram"),
    [
        (Convolutional(), normal(3, 6, 6, 2), 1),
        (Transformer(), jnp.array([[0, 1, 1], [4, 2, 0], [3, 3, 3]]), 5),
        (nn.Sequential([nn.RNN(nn.GRUCell(4)), nn.Dense(2)]), normal(3, 1, 2), 1),
    ],
)
def test_linen_models(model, inputs, gram):
    params = model.init(jax.random.key(0), inputs)
    assert_exact(model.apply, params, inputs, 1e-4)
    assert routes(model.apply, params, inputs) == (False, gram)


@pytest.mark.parametrize("training", [False, True])
def test_nnx_with_batch_norm(training):
    rngs, x = nnx.Rngs(0), normal(5, 3)
    norm = nnx.BatchNorm(4, use_running_average=not training, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), norm, nnx.tanh, nnx.Linear(4, 2, rngs=rngs))
    graph, params, statistics = nnx.split(model, nnx.Param, ...)

    def apply_fn(params, x):
        return nnx.merge(graph, params, statistics, copy=True)(x)

    assert_exact(apply_fn, params, x, 1e-4)
    assert routes(apply_fn, params, x)[0] == training
    whole = jaxreg.jacobian_norms(
        lambda s, x: nnx.merge(graph, s, copy=True)(x), nnx.state(model), x
    )
    assert_close(whole, brute_force_norms(apply_fn, params, x), 1e-4)


def test_an_unfiltered_equinox_model():
    model, x = eqx.nn.MLP(3, 2, 8, 2, jax.nn.silu, key=jax.random.key(0)), normal(5, 3)
    params, rest = eqx.partition(model, eqx.is_array)
    expected = brute_force_norms(lambda p, x: jax.vmap(eqx.combine(p, rest))(x), params, x)
    assert_close(jaxreg.jacobian_norms(lambda m, x: jax.vmap(m)(x), model, x), expected, 1e-4)
    assert routes(lambda m, x: jax.vmap(m)(x), model, x) == (False, 3)
