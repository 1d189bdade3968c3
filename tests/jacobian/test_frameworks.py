"""Unchanged linen, NNX and Equinox models against the whole Jacobian."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxreg
from tests.jacobian.support import assert_exact, routes
from tests.support import assert_close, brute_force_norms, normal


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


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(6)(nn.silu(nn.RMSNorm()(x))), None


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(Block), **axes, length=3)()(x, None)[0].mean(1)


class Padded(nn.Module):
    @nn.compact
    def __call__(self, batch):
        layer = nn.RNN(nn.OptimizedLSTMCell(5), return_carry=True)
        return layer(batch["x"], seq_lengths=batch["lengths"])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (Convolutional(), normal(3, 6, 6, 2)),
        (Transformer(), jnp.array([[0, 1, 1], [4, 2, 0], [3, 3, 3]])),
        (nn.Sequential([nn.RNN(nn.GRUCell(4)), nn.Dense(2)]), normal(3, 4, 2)),
        (Stacked(), normal(3, 2, 6)),
        (Padded(), {"x": normal(3, 4, 2), "lengths": jnp.array([4, 1, 3])}),
    ],
)
def test_linen_models(model, inputs):
    params = model.init(jax.random.key(0), inputs)
    assert_exact(model.apply, params, inputs, 1e-4)
    assert set(routes(model.apply, params, inputs)) <= {"gram", "formed"}


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_nnx_with_batch_norm(training):
    rngs, x = nnx.Rngs(0), normal(5, 3)
    norm = nnx.BatchNorm(4, use_running_average=not training, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), norm, nnx.tanh, nnx.Linear(4, 2, rngs=rngs))
    graph, params, statistics = nnx.split(model, nnx.Param, ...)

    def apply_fn(params, x):
        return nnx.merge(graph, params, statistics, copy=True)(x)

    assert_exact(apply_fn, params, x, 1e-4)
    assert bool(jaxreg.jacobian_routes(apply_fn, params, x).mixing) == training
    whole = jaxreg.jacobian_norms(
        lambda s, x: nnx.merge(graph, s, copy=True)(x), nnx.state(model), x
    )
    assert_close(whole, brute_force_norms(apply_fn, params, x), 1e-4)


def test_an_unfiltered_equinox_model():
    model, x = eqx.nn.MLP(3, 2, 8, 2, jax.nn.silu, key=jax.random.key(0)), normal(5, 3)
    params, rest = eqx.partition(model, eqx.is_array)
    expected = brute_force_norms(lambda p, x: jax.vmap(eqx.combine(p, rest))(x), params, x)
    assert_close(jaxreg.jacobian_norms(lambda m, x: jax.vmap(m)(x), model, x), expected, 1e-4)
    assert routes(lambda m, x: jax.vmap(m)(x), model, x) == ["gram", "formed"] * 3


@pytest.mark.slow
def test_an_equinox_sequence_model():
    keys = jax.random.split(jax.random.key(0), 5)
    layers = (
        eqx.nn.Embedding(20, 8, key=keys[0]),
        eqx.nn.MultiheadAttention(2, 8, inference=True, key=keys[1]),
        eqx.nn.Conv1d(8, 8, 3, padding=1, groups=2, key=keys[2]),
        eqx.nn.ConvTranspose1d(8, 8, 2, stride=2, key=keys[3]),
        eqx.nn.GRUCell(8, 4, key=keys[4]),
    )
    params, rest = eqx.partition(layers, eqx.is_array)

    def one(params, tokens):
        embed, attend, convolve, stretch, cell = eqx.combine(params, rest)
        x = jax.vmap(embed)(tokens)
        x = stretch(jax.nn.gelu(convolve((x + attend(x, x, x)).T))).T
        return jax.lax.scan(lambda h, row: (cell(row, h), None), jnp.zeros(4), x)[0]

    apply_fn, tokens = jax.vmap(one, (None, 0)), jnp.array([[3, 3, 7], [0, 19, 0]])
    assert_exact(apply_fn, params, tokens, 1e-4)
    assert set(routes(apply_fn, params, tokens)) == {"gram", "formed"}


@pytest.mark.slow
def test_an_nnx_language_model_with_tied_embeddings():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(30, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
            self.convolve = nnx.Conv(16, 16, 2, padding="CAUSAL", rngs=rngs)

        def __call__(self, tokens):
            return self.embed.attend(self.norm(self.convolve(self.embed(tokens))))

    (graph, params), tokens = nnx.split(Model(nnx.Rngs(0))), jnp.array([[1, 1], [29, 4], [2, 0]])

    def apply_fn(params, tokens):
        return nnx.merge(graph, params)(tokens)

    assert_exact(apply_fn, params, tokens, 1e-4)
    assert (
        jaxreg.jacobian_routes(apply_fn, params, tokens).leaves["embed/embedding"].route == "gram"
    )
