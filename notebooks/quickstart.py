"""Sweep three regularizers on a digits MLP, then ask whether weight noise equals the penalty.

Run it with `make demo`, or `python notebooks/quickstart.py [figure.png]`.
"""

import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxreg

STEPS = 1500
L1_STRENGTHS = [0, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
JACOBIAN_STRENGTHS = [0, 1e-5, 1e-4, 1e-3]

model = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(10)])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def loss(params, batch, key):
    images, labels = batch
    return cross_entropy(model.apply(params, images), labels).mean()


def accuracy(params, batch):
    images, labels = batch
    return jnp.mean(model.apply(params, images).argmax(axis=-1) == labels)


def run(hyper, key, train, val):
    optimizer = optax.chain(
        jaxreg.add_jacobian_penalty(model.apply, hyper["eta"]),
        jaxreg.add_gradient_noise(1e-7, key=key, decay=0.55),
        jaxreg.prox_adam(
            optax.cosine_decay_schedule(2e-2, STEPS),
            jaxreg.l1(hyper["l1"], where=jaxreg.weights),
        ),
    )
    params = model.init(key, train[0][:1])
    result = jaxreg.fit(loss, params, optimizer, train, key=key, steps=STEPS, batch_size=64)
    return {
        "accuracy": accuracy(result.params, val),
        "sparsity": jaxreg.sparsity(result.params, where=jaxreg.weights),
        "params": result.params,
    }


def save_figure(results, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(4, 3))
    jaxreg.plot.heat_map(results, "accuracy", x="l1", y="eta", mode="max", ax=left)
    jaxreg.plot.sparsity_curve(results, "accuracy", by="eta", ax=right)
    figure.suptitle("Digits: validation accuracy under L1 and the Jacobian penalty eta")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(figure_path):
    images, labels = load_digits(return_X_y=True)
    x_train, x_val, y_train, y_val = train_test_split(images / 16, labels, random_state=0)

    started = time.perf_counter()
    grid = jaxreg.grid(l1=L1_STRENGTHS, eta=JACOBIAN_STRENGTHS)
    results = jaxreg.sweep(run, grid, key=0, args=((x_train, y_train), (x_val, y_val)))
    jax.block_until_ready(results)
    print(results)
    print(f"\n{len(grid['l1'])} configurations in {time.perf_counter() - started:.0f} s")

    best = results.best("accuracy", mode="max")
    print(f"Best: {best}")
    save_figure(results, figure_path)
    print(f"Saved {figure_path}\n")

    winner = best.outputs["params"]
    print(
        jaxreg.checks.weight_noise(
            model.apply, winner, x_val, y_val, 1e-4, key=0, loss=cross_entropy
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/quickstart.png"))
