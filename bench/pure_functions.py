"""Penalties and noise on a tree, jitted and eager, against the plain JAX that they replace."""

import jax
import jax.numpy as jnp
import optax

import jaxreg
from bench.harness import Comparison, eager, jitted
from bench.problems import square_leaves

PENALTY = jaxreg.l1(0.1)


def plain_noise(key, tree):
    noise = optax.tree.random_like(key, tree)
    return jax.tree.map(lambda w, z: w + 0.1 * z, tree, noise)


def plain_value(key, tree):
    return 0.1 * sum(jnp.abs(w).sum() for w in jax.tree.leaves(tree))


def plain_prox(key, tree):
    return jax.tree.map(lambda w: jnp.sign(w) * jnp.maximum(jnp.abs(w) - 0.05, 0), tree)


def compare(title, ours, plain):
    key, large, small = jax.random.key(0), square_leaves(6, 1100), square_leaves(10, 30)
    yield Comparison(
        f"{title}, jitted, 7M elements in 6 leaves",
        jitted("jaxreg", ours, key, large),
        [(jitted("plain JAX", plain, key, large), None)],
    )
    yield Comparison(
        f"{title}, eager, 9k elements in 10 leaves",
        eager("jaxreg", lambda: ours(key, small)),
        [(eager("plain JAX", lambda: plain(key, small)), None)],
    )


def perturb():
    return compare("perturb", lambda key, tree: jaxreg.perturb(key, tree, 0.01), plain_noise)


def penalties():
    yield from compare("L1 value", lambda key, tree: PENALTY.value(tree), plain_value)
    yield from compare("L1 prox", lambda key, tree: PENALTY.prox(tree, 0.5), plain_prox)


ROWS = {"perturb-tree": perturb, "penalties": penalties}
