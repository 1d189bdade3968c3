"""One optimizer step, with donated buffers."""

import jax
import optax

import jaxreg
from bench.harness import Comparison, jitted
from bench.problems import normal, square_leaves

TREES = {"8M parameters in 8 leaves": (8, 1000), "100k parameters in 40 leaves": (40, 50)}


def stepping(name, optimizer, params):
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    gradients = jax.tree.map(lambda w: normal(*w.shape, seed=99) / 100, params)
    return jitted(name, step, params, optimizer.init(params), gradients, carried=2)


def compare(title, ours, peer_name, peer, target):
    for (size, shape), goal in zip(TREES.items(), (target, None), strict=True):
        params = square_leaves(*shape)
        peers = [(stepping(peer_name, peer, params), goal)]
        yield Comparison(f"{title}, {size}", stepping("jaxreg", ours, params), peers)


def gradient_noise():
    ours = optax.chain(jaxreg.add_gradient_noise(0.01, key=0, decay=0.55), optax.adam(1e-3))
    peer = optax.chain(optax.add_noise(0.01, 0.55, key=0), optax.adam(1e-3))
    return compare("Gradient noise, then Adam", ours, "optax.add_noise", peer, 2)


def prox_adam():
    ours = jaxreg.prox_adam(1e-3, jaxreg.l1(1e-4))
    return compare("prox_adam with L1", ours, "optax.adamw", optax.adamw(1e-3), 1 / 1.25)


def prox_sgd():
    ours = jaxreg.prox_sgd(1e-3, jaxreg.elastic_net(1e-4, 0.5), momentum=0.9)
    peer = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(1e-3, momentum=0.9))
    return compare("prox_sgd with the elastic net", ours, "optax.sgd with decay", peer, None)


ROWS = {"gradient-noise": gradient_noise, "prox-adam": prox_adam, "prox-sgd": prox_sgd}
