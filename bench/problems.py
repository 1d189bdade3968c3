"""The models and data that the comparisons share."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def init_mlp(*widths):
    return [
        {"kernel": normal(fan_in, fan_out, seed=i) / fan_in**0.5, "bias": jnp.zeros(fan_out)}
        for i, (fan_in, fan_out) in enumerate(itertools.pairwise(widths))
    ]


def mlp(params, x, activation=jnp.tanh):
    for layer in params[:-1]:
        x = activation(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def classification_loss(params, batch, key=None):
    return cross_entropy(mlp(params, batch[0]), batch[1]).mean()


def square_leaves(count, side):
    return {f"kernel_{i}": normal(side, side, seed=i) for i in range(count)}


def digits():
    """Training and validation sets."""
    x, y = load_digits(return_X_y=True)
    x, y = jnp.asarray(x / 16, jnp.float32), jnp.asarray(y)
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


def assert_same(ours, theirs, tolerance=1e-2):
    """Peers must compute the same thing. The tolerance allows for TF32 products on a GPU."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), "the results differ"
