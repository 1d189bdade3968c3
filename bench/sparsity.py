"""Sparsity against accuracy under minibatch noise: `prox_adam`, and two other ways to zeros."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import jaxreg
from bench.problems import classification_loss, digits, init_mlp, mlp

STRENGTHS, SEEDS, STEPS, PRUNED_BELOW = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2], 5, 4000, 1e-3
RATE = optax.cosine_decay_schedule(1e-2, STEPS)


def plain_adam(leaf):
    mu = 0.9 * leaf.moments["mu"] + 0.1 * leaf.gradient
    nu = 0.999 * leaf.moments["nu"] + 0.001 * leaf.gradient**2
    size = jnp.sqrt(nu / (1 - 0.999**leaf.t)) + 1e-8
    return jaxreg.Move(mu / (1 - 0.9**leaf.t), {"mu": mu, "nu": nu}, size)


PLAIN = jaxreg.Method("plain", {"mu": 0, "nu": 0}, plain_adam)
WAYS = {
    "prox_adam": (lambda penalty: jaxreg.prox_adam(RATE, penalty), 0),
    "plain proximal Adam": (lambda penalty: jaxreg.proximal(PLAIN, RATE, penalty), 0),
    "L1 in the loss, pruned": (
        lambda penalty: optax.chain(jaxreg.add_penalty(penalty), optax.adam(RATE)),
        PRUNED_BELOW,
    ),
}


def breast_cancer():
    x, y = load_breast_cancer(return_X_y=True)
    x, held_x, y, held_y = train_test_split(scale(x), y, test_size=0.3, random_state=0)
    return (x, y), (held_x, held_y)


def outcomes(optimizer_for, threshold, widths, train, held):
    def run(hyper, _, train, held):
        penalty = jaxreg.l1(hyper["strength"], where=jaxreg.weights)
        params = jaxreg.fit(
            classification_loss,
            init_mlp(*widths),
            optimizer_for(penalty),
            train,
            key=hyper["seed"],
            steps=STEPS,
            batch_size=64,
        ).params
        params = jax.tree.map(lambda w: jnp.where(abs(w) < threshold * (w.ndim > 1), 0, w), params)
        accuracy = jnp.mean(mlp(params, held[0]).argmax(1) == held[1])
        objective = classification_loss(params, train) + penalty.value(params)
        return jaxreg.sparsity(params, where=jaxreg.weights), accuracy, objective

    grid = jaxreg.grid(strength=STRENGTHS, seed=range(SEEDS))
    return [
        x.reshape(-1, SEEDS) for x in jaxreg.sweep(run, grid, key=0, args=(train, held)).outputs
    ]


def curves():
    for title, widths, data in [
        ("digits", (64, 64, 10), digits()),
        ("breast cancer", (30, 64, 2), breast_cancer()),
    ]:
        print(f"\nSparsity on {title}, MLP {widths}: zeros, held-out accuracy, training objective")
        for name, way in WAYS.items():
            for strength, zeros, accuracy, objective in zip(
                STRENGTHS, *outcomes(*way, widths, *data), strict=True
            ):
                error = accuracy.std(ddof=1) / SEEDS**0.5
                print(
                    f"  {name:<24}{strength:<8g}{zeros.mean():7.1%}"
                    f"{accuracy.mean():8.1%} ± {error:.1%}{objective.mean():9.4f}"
                )
    return []


ROWS = {"sparsity": curves}
