"""Dropout, noise, label smoothing and sparse activations, against their usual implementations."""

import functools
import importlib.util

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from bench import harness
from bench.harness import Comparison, Contender, eager, jitted
from bench.problems import assert_same, classification_loss, init_mlp, normal

KEY = jax.random.key(0)


def with_pullback(function):
    def both(key, x, cotangent):
        value, pullback = jax.vjp(lambda x: function(key, x), x)
        return value, pullback(cotangent)

    return both


def in_torch(function, x, target=None, *, gradient):
    """`function(torch, x)` on the device that JAX uses, as a list of peers. It may be empty."""
    if harness.is_modelling or not importlib.util.find_spec("torch"):
        return []
    import torch

    function = functools.partial(function, torch)
    on_gpu = jax.default_backend() == "gpu"
    tensor = torch.tensor(np.asarray(x), device="cuda" if on_gpu else "cpu", requires_grad=gradient)
    cotangent = torch.ones_like(function(tensor))

    def call():
        value = function(tensor)
        result = (value, *torch.autograd.grad(value, tensor, cotangent)) if gradient else value
        if on_gpu:
            torch.cuda.synchronize()
        return result

    return [(Contender("PyTorch", call), target)]


def elementwise(title, ours, peer, target, torch_function, torch_target):
    for rows, columns in (2048, 4096), (128, 512):
        x = normal(rows, columns)
        for gradient in (False, True):
            wrap, args = (with_pullback, (KEY, x, x + 1)) if gradient else (lambda f: f, (KEY, x))
            yield Comparison(
                f"{title}, {rows} × {columns}" + ", with the gradient" * gradient,
                jitted("jaxreg", wrap(ours), *args),
                [
                    (jitted(peer[0], wrap(peer[1]), *args), target),
                    *in_torch(torch_function, x, torch_target, gradient=gradient),
                ],
            )
    yield Comparison(
        f"{title}, {rows} × {columns}, eager",
        eager("jaxreg", lambda: ours(KEY, x)),
        [(eager(peer[0], lambda: peer[1](KEY, x)), None)],
    )


def dropout():
    def flax_dropout(key, x):
        return nn.Dropout(0.1, deterministic=False).apply({}, x, rng=key)

    return elementwise(
        "Dropout",
        lambda key, x: jaxreg.dropout(key, x, 0.1),
        ("Flax", flax_dropout),
        3,
        lambda torch, x: torch.nn.functional.dropout(x, 0.1),
        None,
    )


def perturb():
    return elementwise(
        "perturb",
        lambda key, x: jaxreg.perturb(key, x, 0.01),
        ("x + s·jax.random.normal", lambda key, x: x + 0.1 * jax.random.normal(key, x.shape)),
        2,
        lambda torch, x: torch.add(x, torch.randn_like(x), alpha=0.1),
        1,
    )


def smoothed(logits, labels):
    return jaxreg.smoothed_cross_entropy(logits, labels, 0.1)


def optax_smoothing(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, targets).mean()


def smoothing():
    def pytorch(torch, x):
        labels = torch.arange(len(x), device=x.device) % x.shape[1]
        return torch.nn.functional.cross_entropy(x, labels, label_smoothing=0.1)

    for rows, classes in (1024, 32_000), (1024, 50_257), (256, 1000):
        logits, labels = normal(rows, classes), jnp.arange(rows) % classes
        for gradient in (False, True):
            wrap = jax.value_and_grad if gradient else lambda f: f
            mine = jitted("jaxreg", wrap(smoothed), logits, labels)
            peers = [
                (jitted("Optax smooth_labels", wrap(optax_smoothing), logits, labels), 2),
                *in_torch(pytorch, logits, gradient=gradient),
            ]
            assert_same(mine.call(), peers[0][0].call(), 1e-4)
            for peer, _ in peers[1:]:
                assert_same(
                    mine.call(), jax.tree.map(lambda t: t.detach().cpu(), peer.call()), 1e-4
                )
            title = f"Smoothed cross-entropy, {rows} × {classes}" + ", with the gradient" * gradient
            yield Comparison(title, mine, peers)


def own_noise():
    def copies(params, batch, key):
        def one(key, row):
            noise = optax.tree.random_like(key, params)
            return classification_loss(optax.tree.add_scale(params, 0.03, noise), row)

        return jax.vmap(one)(jax.random.split(key, len(batch[0])), batch).mean()

    ours = jaxreg.with_weight_noise(classification_loss, 0.03**2, per_example=True)
    for widths in (784, 512, 512, 10), (64, 64, 10):
        args = init_mlp(*widths), (normal(128, widths[0]), jnp.arange(128) % 10), KEY
        yield Comparison(
            f"Weight noise for each of 128 examples, value and gradient, MLP {widths}",
            jitted("jaxreg", jax.value_and_grad(ours), *args),
            [
                (jitted("vmap over noisy copies", jax.value_and_grad(copies), *args), None),
                (
                    jitted("a step without noise", jax.value_and_grad(classification_loss), *args),
                    None,
                ),
            ],
        )


def k_sparse():
    for rows, units, k in (1024, 4096, 512), (1024, 16_384, 32), (128, 256, 25):

        def scattered(x, k=k):
            values, places = jax.lax.top_k(x, k)
            return jnp.put_along_axis(jnp.zeros_like(x), places, values, -1, inplace=False)

        x = normal(rows, units)
        ours = jitted("jaxreg", lambda x, k=k: jaxreg.k_sparse(x, k), x)
        peer = jitted("lax.top_k and a scatter", scattered, x)
        assert_same(ours.call(), peer.call(), 0)
        yield Comparison(f"k_sparse, {k} of {units} in {rows} rows", ours, [(peer, None)])


ROWS = {
    "dropout": dropout,
    "perturb": perturb,
    "smoothing": smoothing,
    "own-noise": own_noise,
    "k-sparse": k_sparse,
}
