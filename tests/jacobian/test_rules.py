"""Each rule against the whole Jacobian, and the route that it leads to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.jacobian.support import assert_exact, insist_on, routes
from tests.support import normal

tanh, scan = jnp.tanh, jax.lax.scan


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


@jax.custom_vjp
def matmul_with_damped_gradient(x, w):
    return x @ w


matmul_with_damped_gradient.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, 0.5 * tanh(xw[0]).T @ g)
)
straight_through = jax.custom_jvp(lambda w: jnp.round(4 * w) / 4)
straight_through.defjvps(lambda tangent, *_: tangent)


def tokens(x):
    return (x > 0).sum(-1) // 4  # Many are repeated.


def recurrent(cell, x, **settings):
    return scan(lambda h, row: (tanh(cell(h) + row),) * 2, x[:, 0], x.swapaxes(0, 1), **settings)


def stacked(layer, weights, x):
    return scan(lambda h, w: (tanh(layer(h, w)), None), x, weights)[0]


def halves(w):
    return w.reshape(2, 12, 6)


# Each is model(w, x) for w of shape (12, 12) and x of shape (batch, 2, 12).
FACTORED = {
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
    "scaled weight": lambda w, x: tanh(x @ (0.3 * w)) @ (-w / 3).T,
    "stopped copy": lambda w, x: tanh(x @ w) @ jax.lax.stop_gradient(w),
    "slice": lambda w, x: tanh(x @ w[:, 2:9]),
    "repeated and other slices": lambda w, x: tanh(tanh(x @ w[:, :6]) @ w[:, 6:].T) @ w[:, :6],
    "split": lambda w, x: functools.reduce(jnp.multiply, [x @ v for v in jnp.split(w, 3, 1)]),
    "indexed stack": lambda w, x: tanh(x @ halves(w)[0]) @ halves(w)[1].T,
    "unstacked": lambda w, x: jnp.multiply(*(x @ v for v in jnp.unstack(halves(w)))),
    "joined": lambda w, x: tanh(x @ jnp.hstack([w, jnp.ones((12, 3)), w.T])),
    "tied across a reshape": lambda w, x: tanh(x @ w) @ w.reshape(12, 3, 4).mT.reshape(12, 12),
    "flipped": lambda w, x: tanh(x @ w[::-1]),
    "in custom_vjp": lambda w, x: matmul_with_damped_gradient(tanh(x[:, 0] @ w), w),
    "through custom_jvp": lambda w, x: tanh(x @ straight_through(w)),
    "embedding": lambda w, x: tanh(w[tokens(x)]),
    "embedding by column": lambda w, x: tanh(jnp.take(w, tokens(x), axis=1)).swapaxes(0, 1),
    "embedding under vmap": lambda w, x: tanh(jax.vmap(jax.vmap(lambda t: w[t]))(tokens(x))),
    "two indices": lambda w, x: tanh(w.reshape(4, 3, 12)[tokens(x), tokens(-x) % 3]),
    "negative tokens": lambda w, x: tanh(w[tokens(x) - 12 * (x[..., 0] > 0)]),
    "clipped tokens": lambda w, x: tanh(jnp.take(w, 11 * tokens(x), axis=0, mode="clip")),
    "dropped tokens": lambda w, x: tanh(jnp.take(w, 11 * tokens(x), axis=0, fill_value=0.5)),
    "tied embedding": lambda w, x: tanh(w[tokens(x)] + x) @ w.T,
    "embedding tied both ways": lambda w, x: tanh(w[tokens(x)] + w.T[tokens(-x)]) @ w,
    "recurrent": lambda w, x: recurrent(lambda h: h @ w, x)[0],
    "recurrent, reversed": lambda w, x: recurrent(lambda h: h @ w, x, reverse=True)[1].swapaxes(
        0, 1
    ),
    "recurrent and tied": lambda w, x: recurrent(lambda h: tanh(h @ w) @ w.T, x @ w)[0],
    "recurrent slices": lambda w, x: recurrent(lambda h: tanh(h @ w[:, :5]) @ w[:, 7:].T, x)[0],
    "recurrent lookup": lambda w, x: recurrent(lambda h: w[tokens(h)], x)[0],
    "fori_loop": lambda w, x: jax.lax.fori_loop(0, 3, lambda _, h: tanh(h @ w), x),
    "stacked layers": lambda w, x: stacked(lambda h, v: h @ v @ v.T, halves(w), x),
    "stacked with remat": lambda w, x: stacked(
        jax.checkpoint(lambda h, v: h @ v @ v.T), halves(w), x
    ),
    "stacked cells": lambda w, x: stacked(
        lambda h, v: recurrent(lambda r: r @ v @ v.T, h)[1].swapaxes(0, 1), halves(w), x
    ),
    "stack run twice": lambda w, x: jax.lax.fori_loop(
        0, 2, lambda _, h: stacked(lambda h, v: h @ v @ v.T, halves(w), h), x
    ),
}
FORMED = {
    "bias": lambda w, x: tanh(x[:, :, None] + w).sum((1, 2)),
    "gain": lambda w, x: tanh(x[:, 0, :, None] * w).sum(1),
    "long and tied": lambda w, x: tanh(jnp.tile(w[tokens(x)], (1, 9, 1)) @ w.T).sum(1),
    "long sequence": lambda w, x: tanh(jnp.tile(x, (1, 9, 1)) @ w).sum(1),
    "first state": lambda w, x: scan(
        lambda h, row: (tanh(h * row), None), w[0] + x[:, 0], x.swapaxes(0, 1)
    )[0],
    "stacked biases": lambda w, x: stacked(jnp.add, w, x),
    "weight times itself": lambda w, x: tanh(x @ (w @ w)),
}
GENERAL = {
    "product and row": lambda w, x: tanh(x @ w + w[0]),
    "function of the weight": lambda w, x: tanh(x @ (w / jnp.linalg.norm(w))),
    "two reshapes": lambda w, x: tanh(x @ w) @ w.reshape(9, 16).T.reshape(12, 12),
    "overlapping slices": lambda w, x: tanh(x @ w[:, :8]) @ w[:, 4:].T,
    "every other column": lambda w, x: tanh(x @ w[:, ::2]),
    "part of each row": lambda w, x: tanh(w[tokens(x), 2:5]),
    "cond": lambda w, x: jax.lax.cond(w.sum() > 0, lambda: tanh(x @ w), lambda: jnp.sin(x @ w.T)),
    "changed in a scan": lambda w, x: scan(
        lambda c, _: ((tanh(c[0] @ c[1]), c[1].T / 2), None), (x, w), length=3
    )[0][0],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FACTORED)
def test_the_gram_route(name, float64, monkeypatch):
    insist_on("gram", monkeypatch)
    w, x = normal(12, 12) / 3, normal(3, 2, 12)
    assert_exact(FACTORED[name], w, x)
    assert routes(FACTORED[name], w, x) == ["gram"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "stacked matrices",
        "joined",
        "embedding tied both ways",
        "recurrent and tied",
        "stack run twice",
    ],
)
def test_forming_from_the_factors(name, float64, monkeypatch):
    insist_on("formed", monkeypatch)
    w, x = normal(12, 12) / 3, normal(3, 2, 12)
    assert_exact(FACTORED[name], w, x)
    assert routes(FACTORED[name], w, x) == ["formed"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FORMED | GENERAL)
def test_the_other_routes(name, float64):
    model, w, x = (FORMED | GENERAL)[name], normal(12, 12) / 3, normal(3, 2, 12)
    assert_exact(model, w, x)
    assert routes(model, w, x) == ["formed" if name in FORMED else "general"]


def test_a_weight_without_a_rule_slows_no_other():
    def model(params, x):
        return tanh(x @ params["a"]) @ tanh(params["b"])

    params = {"a": normal(9, 8), "b": normal(8, 7), "c": normal(2)}
    assert_exact(model, params, normal(3, 9), 1e-4)
    assert routes(model, params, normal(3, 9)) == ["gram", "general", "unused"]


@pytest.mark.parametrize(("length", "route"), [(10, "gram"), (2000, "formed")])
def test_the_cheaper_route_is_chosen(length, route):
    def model(w, x):
        return scan(lambda h, row: (tanh(h @ w + row), None), x[:, 0], x.swapaxes(0, 1))[0]

    assert routes(model, np.ones((64, 64)), np.ones((2, length, 64))) == [route]


def test_a_cast_to_16_bits():
    def model(w, x):
        return tanh(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))

    w, x = normal(12, 12) / 3, normal(3, 12)
    assert routes(model, w, x) == ["gram"]
    norms, wide = (jaxreg.jacobian_norms(f, w, x) for f in (model, lambda w, x: tanh(x @ w)))
    np.testing.assert_allclose(norms, wide, rtol=8 * float(jnp.finfo(jnp.bfloat16).eps))


def random_convolution(rng):
    """A layer with random settings and layouts, and the shapes of one image and of its kernel."""
    rank, groups = rng.integers(1, 4), rng.choice([1, 1, 2, 4])
    strides, image_dilation, kernel_dilation = rng.integers(1, 3, (3, rank)).tolist()
    window, padding = rng.integers(1, 4, rank), rng.integers(-1, 3, (rank, 2)).tolist()
    pixels = (window - 1) * kernel_dilation + rng.integers(3, 5, rank)
    image, kernel = np.array([4, *pixels]), np.array([rng.choice([4, 8]), 4 // groups, *window])
    lhs, rhs = rng.permutation(rank + 1), rng.permutation(rank + 2)
    spec = (0, *(1 + np.argsort(lhs)).tolist())
    numbers = jax.lax.ConvDimensionNumbers(spec, tuple(np.argsort(rhs).tolist()), spec)

    def layer(w, x):
        settings = strides, padding, image_dilation, kernel_dilation, numbers, int(groups)
        return jax.lax.conv_general_dilated(x, w, *settings)

    return layer, image[lhs].tolist(), kernel[rhs].tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_convolutions(seed, float64, monkeypatch):
    route = ["gram", "formed"][seed % 2]
    insist_on(route, monkeypatch)
    layer, image, kernel = random_convolution(np.random.default_rng(seed))

    def model(params, x):
        hidden = tanh(layer(params[0], tanh(x * params[1]))).reshape(len(x), -1)
        return hidden @ normal(hidden.shape[1], 2)

    params, x = [normal(*kernel) / 3, normal(*image)[None]], normal(2, *image)
    assert_exact(model, params, x)
    assert routes(model, params, x)[0] == route


def convolve(w, x, **settings):
    return jax.lax.conv_general_dilated(x, w, (1,), "SAME", **settings)


CONVOLUTIONAL = {
    "tied to its transpose": (
        "general",
        lambda w, x: convolve(w.swapaxes(0, 1), tanh(convolve(w, x))),
    ),
    "tied to a dense layer": (
        "gram",
        lambda w, x: convolve(w, x)[..., :3].reshape(-1, 12) @ w.reshape(4, 12).T,
    ),
    "flipped and transposed": (
        "gram",
        lambda w, x: jax.lax.conv_transpose(
            x, w, (2,), "SAME", dimension_numbers=("NCH", "OIH", "NCH"), transpose_kernel=True
        ),
    ),
    "recurrent": (
        "gram",
        lambda w, x: jax.lax.fori_loop(0, 2, lambda _, h: tanh(convolve(w, h)), x),
    ),
    "standardized": ("general", lambda w, x: convolve(jax.nn.standardize(w, (1, 2)), x)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_kernels_that_are_tied_or_changed(name, float64, monkeypatch):
    insist_on("gram", monkeypatch)
    (route, model), w, x = CONVOLUTIONAL[name], normal(4, 4, 3) / 3, normal(2, 4, 5)
    assert_exact(lambda w, x: tanh(model(w, x)), w, x)
    assert routes(model, w, x) == [route]
