"""Models, data and independent references that several test files use."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape))


def init_mlp(*widths):
    return [
        {"kernel": normal(a, b, seed=i) / a**0.5, "bias": 0.1 * normal(b, seed=i)}
        for i, (a, b) in enumerate(itertools.pairwise(widths))
    ]


def mlp(params, x):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"][None])
    return x @ params[-1]["kernel"] + params[-1]["bias"][None]


def squared_loss(params, batch, key=None):
    return jnp.mean((mlp(params, batch[0]) - batch[1]) ** 2)


def brute_force_norms(apply_fn, params, inputs):
    """Per-example norms from the whole Jacobian of the whole batch."""
    blocks = jax.tree.leaves(jax.jacrev(apply_fn)(params, inputs))
    return sum(jnp.sum(block.reshape(len(block), -1) ** 2, axis=1) for block in blocks)


def descend(optimizer, loss, params, steps):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    """Each leaf is within `rtol` of the largest entry of the expected leaf, plus `atol`."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, 0, rtol * np.abs(b).max() + atol, equal_nan=False)


def assert_equal(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def assert_independent(*samples):
    correlations = np.corrcoef(samples) - np.eye(len(samples))
    assert np.abs(correlations).max() < 4 / len(samples[0]) ** 0.5
