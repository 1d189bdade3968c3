"""Random small programs against brute force: reuse, functions of weights and control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg._backend import memory
from tests.jacobian.support import assert_exact, insist_on
from tests.support import normal

WIDTH, tanh = 6, jnp.tanh

halve_gradient = jax.custom_vjp(lambda w: w)
halve_gradient.defvjp(lambda w: (w, None), lambda _, g: (g / 2,))

# Square matrices made of the weights.
SOURCES = [
    lambda p: p["a"],
    lambda p: p["a"],
    lambda p: p["b"],
    lambda p: p["stack"][1],
    lambda p: p["table"][2 : 2 + WIDTH],
    lambda p: p["kernel"][0],
    lambda p: jnp.hstack([p["a"][:, :2], p["b"][:, 2:]]),
    lambda p: p["a"] + p["b"],
]
VIEWS = [
    lambda w, p: w,
    lambda w, p: w.T,
    lambda w, p: w.T,
    lambda w, p: w.reshape(2, 3, 6).swapaxes(0, 1).reshape(6, 6),
    lambda w, p: w.reshape(4, 9).T.reshape(6, 6),
    lambda w, p: w[::-1],
    lambda w, p: w * p["gain"][0],
    lambda w, p: halve_gradient(w),
    lambda w, p: tanh(w),
    lambda w, p: w @ p["b"],
    lambda w, p: jax.lax.stop_gradient(w),
]
# Each takes a matrix, all the weights, the hidden state (batch, time, width) and the tokens.
LAYERS = [
    lambda w, p, h, t: h @ w,
    lambda w, p, h, t: h @ w,
    lambda w, p, h, t: jnp.einsum("oi,bti->bto", w, h),
    lambda w, p, h, t: jnp.einsum("btgi,gio->btgo", h.reshape(-1, 2, 2, 3), w.reshape(2, 3, 6)).sum(
        2
    ),
    lambda w, p, h, t: jax.nn.softmax(h @ w @ h.mT) @ h,
    lambda w, p, h, t: h * p["table"][t],
    lambda w, p, h, t: jnp.sin(h @ p["table"].T)[..., :WIDTH],
    lambda w, p, h, t: h + w[t % WIDTH],
    lambda w, p, h, t: jax.nn.standardize(h) * p["gain"] + w[0],
    lambda w, p, h, t: jax.lax.conv_general_dilated(
        h, p["kernel"], (1,), "SAME", dimension_numbers=("NHC", "HIO", "NHC")
    ),
]
ACTIVATIONS = [tanh, jax.nn.gelu, jax.nn.softplus, lambda h: h * jax.nn.sigmoid(h)]


def random_block(rng, depth):
    """A function (params, hidden, tokens) -> hidden."""

    def draw(options):
        return options[rng.integers(len(options))]

    if depth == 0:
        source, first, second, layer, activation = map(
            draw, (SOURCES, VIEWS[:3], VIEWS, LAYERS, ACTIVATIONS)
        )
        return lambda p, h, t: activation(layer(second(first(source(p), p), p), p, h, t))
    f, g = random_block(rng, depth - 1), random_block(rng, rng.integers(depth))

    def stacked(p, h, t):
        return jax.lax.scan(lambda h, a: (f({**p, "a": a}, h, t), None), h, p["stack"])[0]

    def collected(p, h, t):
        return jax.lax.scan(lambda h, _: (f(p, h, t),) * 2, h, length=2, reverse=True)[1].mean(0)

    return draw(
        [
            lambda p, h, t: g(p, f(p, h, t), t),
            lambda p, h, t: f(p, h, t) * g(p, h, t) + h,
            lambda p, h, t: jax.jit(g)(p, jax.checkpoint(f)(p, h, t), t),
            lambda p, h, t: jax.lax.cond(p["gain"][1] > 0, f, g, p, h, t),
            lambda p, h, t: jax.vmap(
                lambda h, t: jax.lax.cond(h[0, 0] > 0, f, g, p, h[None], t[None])[0]
            )(h, t),
            stacked,
            collected,
        ]
    )


def check_random_program(seed, rtol, monkeypatch):
    rng = np.random.default_rng(seed)
    first, second = random_block(rng, 2), random_block(rng, 1)
    batch, mixes = rng.integers(1, 6), rng.random() < 0.2
    insist_on(rng.choice(["gram", "gram", "formed"]), monkeypatch)
    if rng.random() < 0.3:
        monkeypatch.setattr(memory, "_CPU_CHUNK_ELEMENTS", 1)

    def model(params, inputs):
        hidden = first(params, inputs["x"], inputs["tokens"])
        last = second(params, hidden - hidden.mean(0) if mixes else hidden, inputs["tokens"])
        return {"last": last[:, 0, :2], "both": (hidden * last).sum((1, 2))}

    shapes = {
        "a": (6, 6),
        "b": (6, 6),
        "stack": (2, 6, 6),
        "table": (9, 6),
        "kernel": (3, 6, 6),
        "gain": (6,),
    }
    params = {name: normal(*shapes[name], seed=seed + i) / 3 for i, name in enumerate(shapes)}
    inputs = {"x": normal(batch, 2, WIDTH, seed=seed), "tokens": rng.integers(0, 3, (batch, 2))}
    assert_exact(model, params, jax.tree.map(jnp.asarray, inputs), rtol)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_in_float64(seed, float64, monkeypatch):
    check_random_program(seed, 1e-10, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104))
def test_in_float32(seed, monkeypatch):
    check_random_program(seed, 1e-4, monkeypatch)
