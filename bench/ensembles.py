"""Bagged networks against scikit-learn's, with compilation included."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.ensemble import BaggingClassifier
from sklearn.neural_network import MLPClassifier

import jaxreg
from bench.harness import Comparison, Contender
from bench.problems import cross_entropy, digits, mlp

MEMBERS, BATCH = 32, 56


def relu_mlp(params, x):
    return mlp(params, x, jax.nn.relu)


def compare(hidden, epochs):
    (x, y), (x_val, y_val) = jax.device_get(digits())
    steps = epochs * len(x) // BATCH

    def init(key):
        shapes = list(itertools.pairwise((64, *hidden, 10)))
        return [
            {
                "kernel": jax.nn.initializers.glorot_uniform()(own, shape),
                "bias": jnp.zeros(shape[1]),
            }
            for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        ]

    def ours():
        jax.clear_caches()
        return jaxreg.bagging(
            lambda params, batch, key: cross_entropy(relu_mlp(params, batch[0]), batch[1]).mean(),
            init,
            optax.adam(1e-3),
            (x, y),
            key=0,
            members=MEMBERS,
            steps=steps,
            batch_size=BATCH,
        )

    def theirs():
        member = MLPClassifier(
            hidden, alpha=0, batch_size=BATCH, max_iter=epochs, n_iter_no_change=epochs
        )
        with warnings.catch_warnings(action="ignore"):  # That it stopped at max_iter.
            return BaggingClassifier(member, MEMBERS, n_jobs=-1, random_state=0).fit(x, y)

    found = jaxreg.ensemble_prediction(relu_mlp, ours(), x_val, logits=True)
    mine = np.mean(np.argmax(found.mean, 1) == y_val)
    peer = theirs().score(x_val, y_val)  # This also starts scikit-learn's workers.
    return Comparison(
        f"Bagging {MEMBERS} MLPs with hidden layers {hidden}, {steps} steps each, compile included",
        Contender("jaxreg", ours),
        [(Contender("BaggingClassifier, all cores", theirs), 2)],
        includes_compile=True,
        conditions={f"accuracy {mine:.3f} against {peer:.3f}": mine > peer - 0.01},
    )


ROWS = {
    "bagging": lambda: itertools.starmap(compare, [((64,), 200), ((64,), 40), ((256, 256), 40)])
}
