"""64 configurations of 1,000 AdamW steps on a digits MLP."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from bench.harness import Comparison, Contender, eager, jitted
from bench.models import CNN
from bench.problems import classification_loss, cross_entropy, digits, init_mlp, normal

STEPS, BATCH = 1000, 64
GRID = jaxreg.grid(rate=np.geomspace(1e-3, 3e-2, 8), decay=np.geomspace(1e-4, 1, 8))


def adamw(hyper):
    return optax.adamw(hyper["rate"], weight_decay=hyper["decay"])


def run(hyper, key, params, train, val):
    result = jaxreg.fit(
        classification_loss, params, adamw(hyper), train, key=key, steps=STEPS, batch_size=BATCH
    )
    return classification_loss(result.params, val)


def plain_step(optimizer, carry, rows, train):
    params, state = carry
    gradients = jax.grad(classification_loss)(params, (train[0][rows], train[1][rows]))
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def python_loop(params, train, val):
    batches = np.random.default_rng(0).integers(len(train[0]), size=(STEPS, BATCH), dtype=np.int32)
    losses = []
    for values in zip(*GRID.values(), strict=True):
        optimizer = adamw(dict(zip(GRID, map(float, values), strict=True)))
        step = jax.jit(functools.partial(plain_step, optimizer))
        carry = params, optimizer.init(params)
        for rows in batches:
            carry = step(carry, rows, train)
        losses.append(classification_loss(carry[0], val))
    return jnp.stack(losses)


def scanned(hyper, key, params, train, val):
    optimizer = adamw(hyper)
    (params, _), _ = jax.lax.scan(
        lambda carry, rows: (plain_step(optimizer, carry, rows, train), None),
        (params, optimizer.init(params)),
        jax.random.randint(key, (STEPS, BATCH), 0, len(train[0])),
    )
    return classification_loss(params, val)


def from_cold(name, call):
    return Contender(name, lambda: (jax.clear_caches(), call())[1])


def cold():
    args = (init_mlp(64, 64, 10), *digits())
    yield Comparison(
        "Sweep, 64 configurations x 1,000 steps, compile included",
        from_cold("jaxreg", lambda: jaxreg.sweep(run, GRID, key=0, args=args)),
        [(from_cold("Python loop, a jitted step each", lambda: python_loop(*args)), 10)],
        includes_compile=True,
    )


def warm():
    args = (init_mlp(64, 64, 10), *digits())
    by_hand = jax.vmap(scanned, (0, None, None, None, None))
    ours = eager("jaxreg", lambda: jaxreg.sweep(run, GRID, key=0, args=args))
    peer = jitted("jit(vmap(scan))", by_hand, GRID, jax.random.key(0), *args)
    as_good = bool(ours.call().outputs.min() < 1.1 * peer.call().min())
    yield Comparison(
        "Sweep, 64 configurations x 1,000 steps, warm",
        ours,
        [(peer, 1)],
        conditions={"best validation loss within 10% of the peer's": as_good},
    )


def single_fits():
    """`fit` alone, where drawing batches is a large part of a step."""
    for widths, rows in [((20, 3), 200_000), ((300, 400, 400, 10), 5000)]:
        data = normal(rows, widths[0]), jnp.arange(rows) % widths[-1]
        args = {"rate": 1e-3, "decay": 1e-2}, jax.random.key(0), init_mlp(*widths), data, data
        yield Comparison(
            f"fit, 1,000 steps, MLP {'-'.join(map(str, widths))}, {rows:,} examples",
            jitted("jaxreg", run, *args),
            [(jitted("jit(scan)", scanned, *args), None)],
        )


def convolutional_fit():
    model, data = CNN(), (normal(64, 28, 28, 1), jnp.arange(64) % 10)
    params, optimizer = model.init(jax.random.key(0), data[0]), optax.sgd(0.01)

    def loss(params, batch, key=None):
        return cross_entropy(model.apply(params, batch[0]), batch[1]).mean()

    def fit(links):
        chain = optax.chain(*links, optimizer)
        return lambda: jaxreg.fit(loss, params, chain, data, key=0, steps=10).params

    @jax.jit
    def step(params, data):
        return optax.tree.add_scale(params, -0.01, jax.grad(loss)(params, data))

    def in_scan(params, data):
        return jax.lax.scan(lambda params, _: (step(params, data), None), params, length=10)[0]

    loop = eager("Python loop of jitted steps", lambda: functools.reduce(step, [data] * 10, params))
    peers = [(loop, None), (jitted("jit(scan)", in_scan, params, data), None)]
    plain = eager("jaxreg", fit([]))
    yield Comparison("fit, 10 steps, CNN, batch 64", plain, peers)
    link = jaxreg.add_jacobian_penalty(model.apply, 1e-4, probes=1, key=0)
    title = "The same with add_jacobian_penalty, probes=1"
    yield Comparison(
        title, eager("with", fit([link])), [(dataclasses.replace(plain, name="without"), None)]
    )


ROWS = {"fit": single_fits, "fit-cnn": convolutional_fit, "sweep-cold": cold, "sweep-warm": warm}
