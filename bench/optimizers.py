"""One optimizer step, with donated buffers."""

import dataclasses

import jax
import optax

import jaxreg
from bench.harness import Comparison, jitted
from bench.problems import normal, square_leaves
from jaxreg._backend.platform import is_cpu

# An accelerator takes this many steps in each call, or the host's dispatch would hide their cost.
STEPS = 16
TREES = {"8M parameters in 8 leaves": (8, 1000), "100k parameters in 40 leaves": (40, 50)}


def stepping(name, optimizer, params):
    def step(carry, gradients):
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def one(params, state, gradients):
        return step((params, state), gradients)

    def several(params, state, gradients):
        return jax.lax.scan(lambda *args: (step(*args), None), (params, state), gradients)[0]

    state = optimizer.init(params)
    if is_cpu():
        gradients = jax.tree.map(lambda w: normal(*w.shape, seed=99) / 100, params)
        return jitted(name, one, params, state, gradients, carried=2)
    key = jax.random.key(99)
    gradients = jax.tree.map(lambda w: jax.random.normal(key, (STEPS, *w.shape)) / 100, params)
    contender = jitted(name, several, params, state, gradients, carried=2)
    return dataclasses.replace(contender, handicap=1 / STEPS)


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
