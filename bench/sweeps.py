"""64 configurations of 1,000 AdamW steps on a digits MLP."""

import dataclasses
import functools
import os
import subprocess
import sys
import tempfile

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
    wide = normal(5000, 300), jnp.arange(5000) % 10
    for title, grid, args in [
        ("digits MLP 64-64-10", GRID, (init_mlp(64, 64, 10), *digits())),
        ("softmax regression on digits", GRID, (init_mlp(64, 10), *digits())),
        ("MLP 300-400-400-10", first(6), (init_mlp(300, 400, 400, 10), wide, wide)),
    ]:

        def in_turn(grid, *rest):
            return jax.lax.map(lambda hyper: scanned(hyper, *rest), grid)

        ours = eager("jaxreg", functools.partial(jaxreg.sweep, run, grid, key=0, args=args))
        peers = [
            (jitted(name, function, grid, jax.random.key(0), *args), 1)
            for name, function in [
                ("jit(vmap(scan))", jax.vmap(scanned, (0, None, None, None, None))),
                ("jit(lax.map(scan))", in_turn),
            ]
        ]
        as_good = bool(ours.call().outputs.min() < 1.1 * peers[0][0].call().min())
        yield Comparison(
            f"Sweep, {len(grid['rate'])} configurations x 1,000 steps, warm, {title}",
            ours,
            peers,
            conditions={"best validation loss within 10% of the peer's": as_good}
            if grid is GRID
            else {},
        )


def first(number):
    return {name: np.resize(values, number) for name, values in GRID.items()}


def digits_sweep(number, **options):
    args = (init_mlp(64, 64, 10), *digits())
    return functools.partial(jaxreg.sweep, run, first(number), key=0, args=args, **options)


def growth():
    yield Comparison(
        "Sweep, ten times the configurations",
        eager("640 configurations", digits_sweep(640)),
        [(eager("64 configurations", digits_sweep(64)), 1 / 11)],
    )


def two_devices():
    """The number of CPU devices is fixed when JAX starts, so each gets a process.

    Naming the devices keeps a lone one from running several chunks at once.
    """
    code = (
        "import jax; from bench import harness, sweeps; "
        "print(harness._block(sweeps.digits_sweep(64, devices=jax.devices())))"
    )

    def on(devices):
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        times = [
            float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(3)
        ]
        return Contender(f"JAX_NUM_CPU_DEVICES={devices}", None, seconds=np.median(times))

    yield Comparison("Sweep, 64 configurations, two CPU devices against one", on(2), [(on(1), 1.5)])


def bookkeeping():
    def saved():
        with tempfile.TemporaryDirectory() as folder:
            return digits_sweep(4800, checkpoint=folder, progress=True)()

    digits_sweep(4800)()
    yield Comparison(
        "Sweep of about a minute",
        Contender("with checkpoints and progress", saved),
        [(Contender("without", digits_sweep(4800, progress=False)), 1 / 1.05)],
        includes_compile=True,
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


ROWS = {
    "fit": single_fits,
    "fit-cnn": convolutional_fit,
    "sweep-cold": cold,
    "sweep-warm": warm,
    "sweep-growth": growth,
    "sweep-devices": two_devices,
    "sweep-checkpoints": bookkeeping,
}
