"""The Jacobian penalty and its relatives, value and gradient."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from bench import harness
from bench.harness import Comparison, eager, jitted
from bench.models import CNN, ResNet18, Transformer
from bench.peers import HAS_BACKPACK, by_backpack, by_jacrev
from bench.problems import assert_same, cross_entropy, init_mlp, mlp, normal


class Problem(NamedTuple):
    title: str
    apply_fn: Callable
    params: object
    x: jax.Array

    def timed(self, name, function):
        return jitted(name, jax.value_and_grad(function), self.params, self.x)

    def ours(self, name="jaxreg", **settings):
        return self.timed(
            name,
            lambda params, x: jaxreg.jacobian_penalty(self.apply_fn, params, x, 1.0, **settings),
        )

    def plain(self):
        def loss(params, x):
            outputs = self.apply_fn(params, x)
            labels = jnp.zeros(outputs.shape[:-1], int)
            return jnp.mean(cross_entropy(outputs, labels) if outputs.shape[-1] > 1 else outputs**2)

        return self.timed("a plain gradient step", loss)

    def jacrev(self, ours, at_once=None):
        name = "vmap(jacrev)" + (f", {at_once} at a time" if at_once else "")
        peer = jitted(name, by_jacrev(self.apply_fn, at_once), self.params, self.x)
        assert_same(*(_as_one_vector(each.call()) for each in (ours, peer)))
        return peer

    def backpack(self, ours, activation, target):
        if harness.is_modelling:
            return []
        if not HAS_BACKPACK:
            print("\nBackPACK is not installed.")
            return []
        value, gradients = ours.call()
        layers, gradients = (
            x if isinstance(x, list) else list(x.values()) for x in (self.params, gradients)
        )
        peer = functools.partial(by_backpack, layers, activation, self.x, (value, gradients))
        return [(peer(tuned=False), None), (peer(tuned=True), target)]

    def exact(self, ours, peers, *, step=None, memory=None):
        """`step` is the most that it may cost, in plain gradient steps."""
        plain = self.plain()
        peers = [*peers, (plain, step and 1 / step)]
        return Comparison(
            f"Jacobian penalty, {self.title}",
            ours,
            peers,
            memory,
            conditions=_compiles_soon(ours, plain),
        )

    def probed(self, *, has_target=True):
        ours, plain = self.ours(probes=1, key=0), self.plain()
        conditions = _compiles_soon(ours, plain)
        title = f"Jacobian penalty, probes=1, {self.title}"
        return Comparison(
            title, ours, [(plain, 1 / 4 if has_target else None)], conditions=conditions
        )


def _as_one_vector(result):
    return result[0], jnp.concatenate([x.ravel() for x in jax.tree.leaves(result[1])])


def _compiles_soon(ours, plain):
    ratio = ours.compile_seconds / plain.compile_seconds
    return {f"compile time {ratio:.1f}x the plain step's, at most 4x": ratio <= 4}


def perceptron(*widths, batch):
    title = f"tanh MLP {'-'.join(map(str, widths))}, batch {batch}"
    return Problem(title, mlp, init_mlp(*widths), normal(batch, widths[0]))


def network(title, model, x):
    variables = jax.jit(model.init)(jax.random.key(0), x)

    def apply_fn(params, x):
        return model.apply({**variables, "params": params}, x, mutable="batch_stats")[0]

    return Problem(f"{title}, batch {len(x)}", apply_fn, variables["params"], x)


def tokens(*shape):
    return jnp.asarray(np.random.default_rng(0).integers(0, 8000, shape))


def headline():
    problem = perceptron(784, 512, 512, 10, batch=128)
    ours = problem.ours()
    # The products that no exact method avoids: three for the 10 x 128 cotangents of the middle
    # layer, three for its activations and two for the first layer's.
    args = normal(1280, 512), normal(128, 784), normal(784, 512), normal(512, 512)
    floor = jitted(
        "floor: its matrix products alone",
        lambda g, x, first, w: (g @ w @ w @ w, x.T @ (x @ first @ w @ w @ w)),
        *args,
    )
    peers = [(problem.jacrev(ours), 100), (problem.jacrev(ours, 1), None), (floor, None)]
    yield problem.exact(ours, peers + problem.backpack(ours, "Tanh", 5), memory=64e6)
    yield problem.probed()

    problem = perceptron(784, 512, 512, 1, batch=128)
    ours = problem.ours()
    yield problem.exact(ours, problem.backpack(ours, "Tanh", 1.5), step=2)
    yield problem.probed()


def convolutional():
    problem = network("CNN", CNN(), normal(64, 28, 28, 1))
    ours = problem.ours()
    peers = [(problem.jacrev(ours), 25), (problem.jacrev(ours, 1), None)]
    yield problem.exact(ours, peers + problem.backpack(ours, "ReLU", 2), memory=300e6)
    yield problem.probed()


def transformer():
    problem = network("transformer classifier", Transformer(), tokens(16, 32))
    ours = problem.ours()
    peers = [(problem.jacrev(ours, at_once), 10) for at_once in (None, 1)]
    yield problem.exact(ours, peers, memory=peers[0][0].temporary_bytes / 10)
    yield problem.probed()


def large():
    images = normal(32, 32, 32, 3)
    for title, model, x in [
        ("ResNet-18", ResNet18(training=False), images),
        ("ResNet-18 with BatchNorm in training mode", ResNet18(training=True), images),
        ("tied language model, 6 layers, 128 tokens", Transformer(6, classes=None), tokens(8, 128)),
    ]:
        yield network(title, model, x).probed(has_target=False)


def growth():
    images = functools.partial(network, "CNN", CNN())
    for title, small, big in [
        ("MLP, batch", *(perceptron(784, 512, 512, 10, batch=n) for n in (128, 1280))),
        # The passes for the outputs cross 10 and 100 square layers.
        ("MLP, depth", *(perceptron(*[256] * n, 10, batch=128) for n in (12, 102))),
        ("CNN, batch", *(images(normal(n, 28, 28, 1)) for n in (64, 640))),
        ("transformer, batch", *(network("", Transformer(), tokens(n, 32)) for n in (16, 160))),
        ("transformer, depth", *(network("", Transformer(n), tokens(16, 32)) for n in (2, 20))),
    ]:
        ours, peer = big.ours("ten times"), small.ours("once")
        compiles = {"compile time at most 12x": ours.compile_seconds <= 12 * peer.compile_seconds}
        yield Comparison(
            f"Growth of the Jacobian penalty: {title}", ours, [(peer, 1 / 12)], conditions=compiles
        )


def other_sizes():
    for problem in perceptron(20, 48, 3, batch=32), perceptron(300, 1000, 700, 200, 25, batch=500):
        ours = problem.ours()
        peers = [(problem.jacrev(ours), None)] if len(problem.x) < 100 else []
        yield Comparison(
            f"Jacobian penalty, {problem.title}",
            ours,
            peers + problem.backpack(ours, "Tanh", None)[1:],
        )
    problem = perceptron(784, 512, 512, 1000, batch=128)
    yield Comparison(
        f"Jacobian penalty, {problem.title}", problem.ours(), [(problem.plain(), None)]
    )

    last_step = nn.Sequential([nn.RNN(nn.OptimizedLSTMCell(128)), lambda h: h[:, -1], nn.Dense(5)])
    for problem in [
        network(
            "CNN with three convolutions on 40×40×3",
            CNN((24, 48, 96), 100, 6),
            normal(20, 40, 40, 3),
        ),
        network("LSTM of width 128, 50 steps", last_step, normal(32, 50, 64)),
        network(
            "transformer, 4 layers in a scan, width 128",
            Transformer(4, 128, scanned=True),
            tokens(12, 20),
        ),
    ]:
        ours = problem.ours()
        peers = [(problem.jacrev(ours, at_once), None) for at_once in (None, 1)]
        yield Comparison(f"Jacobian penalty, {problem.title}", ours, peers)


def relatives():
    problem = perceptron(256, 256, 256, 10, batch=64)
    labels = jnp.arange(64) % 10

    def gauss_newton(params, x, label):
        jacobians, p = jax.tree.leaves(jax.jacrev(mlp)(params, x)), jax.nn.softmax(mlp(params, x))
        kernel = sum(j.reshape(10, -1) @ j.reshape(10, -1).T for j in jacobians)
        return jnp.sum((jnp.diag(p) - jnp.outer(p, p)) * kernel) / 2

    def input_jacobian(params, x, label):
        return jnp.sum(jax.jacrev(mlp, 1)(params, x) ** 2)

    def loss_gradient(params, x, label):
        return optax.tree.norm(
            jax.grad(lambda p: cross_entropy(mlp(p, x), label))(params), squared=True
        )

    for direct in gauss_newton, input_jacobian, loss_gradient:
        name = f"{direct.__name__}_penalty"
        penalty = functools.partial(getattr(jaxreg, name), mlp)
        if direct is input_jacobian:
            ours = problem.timed("jaxreg", lambda p, x, f=penalty: f(p, x, 1.0))
        else:
            ours = problem.timed(
                "jaxreg", lambda p, x, f=penalty: f(p, x, labels, 1.0, loss=cross_entropy)
            )
        peer = problem.timed(
            "plain JAX under vmap",
            lambda p, x, f=direct: jax.vmap(f, (None, 0, 0))(p, x, labels).mean(),
        )
        assert_same(*(_as_one_vector(each.call()) for each in (ours, peer)))
        yield Comparison(f"{name}, {problem.title}", ours, [(peer, None)])


def other_interfaces():
    title, _, params, x = perceptron(64, 100, 10, batch=50)
    yield Comparison(
        f"Jacobian penalty, value only, called eagerly, {title}",
        eager("jaxreg", lambda: jaxreg.jacobian_penalty(mlp, params, x, 1.0)),
        [(jitted("vmap(jacrev), jitted", lambda *args: by_jacrev(mlp)(*args)[0], params, x), None)],
    )
    small = network("small CNN", CNN((8, 16), 32), normal(16, 16, 16, 1))
    for title, apply_fn, params, x in perceptron(64, 100, 10, batch=50), small:
        scales = jnp.linspace(0.5, 1.5, 16)
        members = jax.vmap(optax.tree.scale, (0, None))(scales, params)
        penalty = functools.partial(jaxreg.jacobian_penalty, apply_fn, variance=1.0)
        functions = {"jaxreg": jax.value_and_grad(penalty), "vmap(jacrev)": by_jacrev(apply_fn)}
        ours, peer = (
            jitted(name, jax.vmap(f, (0, None)), members, x) for name, f in functions.items()
        )
        yield Comparison(f"Jacobian penalty, vmapped over 16 models: {title}", ours, [(peer, None)])


ROWS = {
    "jacobian": headline,
    "jacobian-cnn": convolutional,
    "jacobian-transformer": transformer,
    "jacobian-large": large,
    "jacobian-growth": growth,
    "jacobian-sizes": other_sizes,
    "jacobian-relatives": relatives,
    "jacobian-calls": other_interfaces,
}
