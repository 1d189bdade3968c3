"""The weight-noise check against plain Monte Carlo, at equal standard error."""

import functools

import jax
import optax

import jaxreg
from bench.harness import Comparison, jitted
from bench.problems import cross_entropy, digits, init_mlp, mlp

VARIANCE, SAMPLES = 1e-3, 1024


def plain_monte_carlo(model, loss, params, x, targets, key):
    """The standard error of the noise gap."""

    def noisy_loss(key):
        noise = optax.tree.random_like(key, params)
        noisy = optax.tree.add_scale(params, VARIANCE**0.5, noise)
        return loss(model(noisy, x), targets).sum() / len(x)

    with jax.default_matmul_precision("highest"):
        losses = jax.vmap(noisy_loss)(jax.random.split(key, SAMPLES))
    return losses.std(ddof=1) / SAMPLES**0.5


def compare(title, model, params, data, loss, must_conclude):
    def check(params, x, targets, key):
        return jaxreg.checks.weight_noise(model, params, x, targets, VARIANCE, key=key, loss=loss)

    args = (params, *data, jax.random.key(0))
    ours = jitted("jaxreg", check, *args)
    plain = functools.partial(plain_monte_carlo, model, loss or optax.squared_error)
    peer = jitted("plain Monte Carlo, to equal error", plain, *args)
    report = ours.call()
    peer.handicap = float(peer.call() / report.stderr) ** 2
    conclusive = {"conclusive": bool(report.holds | report.fails)} if must_conclude else {}
    return Comparison(f"Check at variance 1e-3, {title}", ours, [(peer, 20)], conditions=conclusive)


def trained(model, params, data, loss):
    def objective(params, batch, key):
        return loss(model(params, batch[0]), batch[1]).sum() / len(batch[0])

    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 2000))
    return jaxreg.fit(objective, params, optimizer, data, key=0, steps=2000, batch_size=64).params


def weight_noise():
    (x, labels), _ = digits()
    one_hot = jax.nn.one_hot(labels, 10)
    relu_mlp = functools.partial(mlp, activation=jax.nn.relu)
    start = init_mlp(64, 64, 10)
    for name, model, targets, loss in [
        ("tanh network, squared error", mlp, one_hot, None),
        ("ReLU network, squared error", relu_mlp, one_hot, None),
        ("tanh network, cross-entropy", mlp, labels, cross_entropy),
    ]:
        data = (x[:256], targets[:256])
        yield compare(f"untrained {name}", model, start, data, loss, False)
        fitted = trained(model, start, (x, targets), loss or optax.squared_error)
        yield compare(f"trained {name}", model, fitted, data, loss, True)
    yield compare("linear model", mlp, init_mlp(64, 10), (x[:256], one_hot[:256]), None, True)


ROWS = {"check": weight_noise}
