"""The Jacobian penalty, value and gradient."""

import importlib.util
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench.harness import Comparison, Contender, eager, jitted
from bench.problems import assert_same, init_mlp, mlp, normal


def ours(params, x):
    return jaxreg.jacobian_penalty(mlp, params, x, 1.0)


def by_jacrev(params, x):
    jacobians = jax.vmap(jax.jacrev(mlp), (None, 0))(params, x)
    return sum(jnp.sum(j * j) for j in jax.tree.leaves(jacobians)) / len(x)


def backpack_contender(params, x, expected, tuned):
    """`BatchL2Grad`, one backward pass per output, on the device that JAX uses."""
    import torch
    from backpack import backpack, extend
    from backpack.extensions import BatchL2Grad

    warnings.filterwarnings("ignore", "Full backward hook")
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # As JAX.
    layers = []
    for layer in params:
        linear = torch.nn.Linear(*layer["kernel"].shape)
        linear.weight.data = torch.tensor(np.array(layer["kernel"].T))
        linear.bias.data = torch.tensor(np.array(layer["bias"]))
        layers += [linear, torch.nn.Tanh()]
    model = extend(torch.nn.Sequential(*layers[:-1]).to(device))
    inputs, leaves = torch.tensor(np.array(x), device=device), list(model.parameters())
    # Asking for the biases alone fires every hook, and skips the unused kernel gradients.
    wanted = leaves[1::2] if tuned else leaves

    def call():
        outputs, norms = model(inputs), 0
        for column in outputs.unbind(dim=1):
            with backpack(BatchL2Grad(), retain_graph=True):
                torch.autograd.grad(column.sum(), wanted, create_graph=True)
            norms = norms + sum(leaf.batch_l2 for leaf in leaves)
        value = norms.mean()
        gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
        return value.item(), gradients

    value, gradients = call()
    kernels = [gradient.T.cpu().numpy() for gradient in gradients[::2]]
    assert_same((value, kernels), (expected[0], [layer["kernel"] for layer in expected[1]]))
    return Contender("BackPACK, " + ("tuned" if tuned else "all gradients"), call)


def compare(title, widths, batch, *, jacrev_target=None, backpack_target=None, memory=None):
    params, x = init_mlp(*widths), normal(batch, widths[0])
    contender = jitted("jaxreg", jax.value_and_grad(ours), params, x)
    peers = []
    if batch * widths[-1] * sum(w.size for w in jax.tree.leaves(params)) < 1e9:
        peers.append(
            (jitted("vmap(jacrev)", jax.value_and_grad(by_jacrev), params, x), jacrev_target)
        )
        assert_same(contender.call(), peers[0][0].call())
    if importlib.util.find_spec("backpack"):
        peers.append((backpack_contender(params, x, contender.call(), False), None))
        peers.append((backpack_contender(params, x, contender.call(), True), backpack_target))
    else:
        title += " (BackPACK is not installed)"
    return Comparison(f"Jacobian penalty, {title}", contender, peers, memory)


def headline():
    title = "tanh MLP 784-512-512-10, batch 128"
    widths = (784, 512, 512, 10)
    comparison = compare(title, widths, 128, jacrev_target=100, backpack_target=5, memory=64e6)
    # The products that no exact method avoids: three for the 10 x 128 cotangents of the middle
    # layer, three for its activations and two for the first layer's.
    args = normal(1280, 512), normal(128, 784), normal(784, 512), normal(512, 512)
    floor = jitted(
        "floor: its matrix products alone",
        lambda g, x, first, w: (g @ w @ w @ w, x.T @ (x @ first @ w @ w @ w)),
        *args,
    )
    comparison.peers.append((floor, None))
    yield comparison


def other_sizes():
    yield compare("tanh MLP 20-48-3, batch 32", (20, 48, 3), 32)
    yield compare("tanh MLP 300-1000-700-200-25, batch 500", (300, 1000, 700, 200, 25), 500)


def other_interfaces():
    params, x = init_mlp(64, 100, 10), normal(50, 64)
    yield Comparison(
        "Jacobian penalty, value only, called eagerly, MLP 64-100-10, batch 50",
        eager("jaxreg", lambda: ours(params, x)),
        [(jitted("vmap(jacrev), jitted", by_jacrev, params, x), None)],
    )
    members = jax.tree.map(
        lambda w: w * jnp.linspace(0.5, 1.5, 16).reshape(-1, *[1] * w.ndim), params
    )
    contenders = [
        jitted(name, jax.vmap(jax.value_and_grad(penalty), (0, None)), members, x)
        for name, penalty in [("jaxreg", ours), ("vmap(jacrev)", by_jacrev)]
    ]
    title = "Jacobian penalty, vmapped over 16 such models"
    yield Comparison(title, contenders[0], [(contenders[1], None)])


ROWS = {"jacobian": headline, "jacobian-sizes": other_sizes, "jacobian-calls": other_interfaces}
