"""The programs that wrote `release-0.4.0.zip`. They must stay as they are.

To store the same for another release, run this file with that release, and name the archive.
"""

import pathlib
import shutil
import sys
import tempfile

import flax.serialization
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg

X = np.float32(np.sin(np.arange(69).reshape(23, 3) ** 2))
DATA = X, X[:, 0] + 0.3 * np.cos(9 * X[:, 1])
GRID = jaxreg.grid(l1=[0.0, 0.01, 0.1], rate=[0.02, 0.1])


def error(w, batch, key=None):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def train(hyper, key, state, steps, data=DATA, validation=DATA):
    optimizer = optax.chain(
        jaxreg.add_jacobian_penalty(lambda w, x: x @ w, 1e-3, probes=1, key=key),
        jaxreg.add_gradient_noise(1e-8, key=key),
        jaxreg.prox_adam(hyper["rate"], jaxreg.l1(hyper["l1"])),
    )
    options = {"batch_size": 5, "validation": validation, "metric_fn": error, "eval_every": 4}
    return jaxreg.fit(
        error, state or jnp.full(3, 0.5), optimizer, data, key=key, steps=steps, **options
    )


def run(hyper, key, data, validation):
    return train(hyper, key, None, 18, data, validation)


def sweep(run=run, **options):
    folds = jaxreg.k_fold(DATA, np.repeat([0, 1], [13, 10]), key=None)
    return jaxreg.sweep(run, GRID, key=0, folds=folds, chunk_size=2, **options)


def halving(**options):
    return jaxreg.successive_halving(
        train, GRID, "best_metric", key=0, steps=18, rungs=2, chunk_size=2, **options
    )


def fit(state, steps):
    return train({"l1": 0.01, "rate": 0.1}, 0, state, steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        results = {"sweep": sweep(checkpoint=folder / "sweep")}
        results["halving"] = halving(checkpoint=folder / "halving")
        expected = {f"{kind} score": x.mean("best_metric") for kind, x in results.items()}
        expected |= {f"{kind} best": x.outputs.best_params for kind, x in results.items()}
        (folder / "state.msgpack").write_bytes(flax.serialization.to_bytes(fit(None, 8).state))
        np.savez(folder / "expected.npz", **expected, fit=fit(None, 16).params)
        for marker in folder.rglob("commit_success.txt"):
            marker.write_text("")  # Orbax puts the folder's path there, and never reads it.
        shutil.make_archive(sys.argv[1], "zip", folder)
