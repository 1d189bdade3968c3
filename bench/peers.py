"""Other ways to the Jacobian penalty and its gradient."""

import importlib.util
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import Contender
from bench.problems import assert_same

HAS_BACKPACK = importlib.util.find_spec("backpack") is not None


def by_jacrev(apply_fn, at_once=None):
    """`vmap(jacrev)`, value and gradient; or that for `at_once` examples after another."""

    def penalty(params, x):
        jacobians = jax.vmap(jax.jacrev(lambda p, row: apply_fn(p, row[None])), (None, 0))(
            params, x
        )
        return sum(jnp.sum(j * j) for j in jax.tree.leaves(jacobians)) / len(x)

    def in_chunks(params, x):
        def add(total, chunk):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(penalty)(params, chunk)), None

        chunks = x.reshape(-1, at_once, *x.shape[1:])
        total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, (0.0, params)), chunks)
        return jax.tree.map(lambda x: x / len(chunks), total)

    return in_chunks if at_once else jax.value_and_grad(penalty)


def _in_torch_layout(layers):
    """Each layer's kernel and bias, from Flax's layouts. Images become channels-first."""
    arrays, channels = [], None
    for layer in layers:
        kernel = np.array(layer["kernel"])
        if kernel.ndim == 4:
            kernel, channels = kernel.transpose(3, 2, 0, 1), kernel.shape[-1]
        else:
            rows = kernel.reshape(-1, channels or 1, kernel.shape[1]).swapaxes(0, 1)
            kernel, channels = rows.reshape(kernel.shape).T, None
        arrays += [np.ascontiguousarray(kernel), np.array(layer["bias"])]
    return arrays


def by_backpack(layers, activation, x, expected, *, tuned):
    """`BatchL2Grad`, one backward pass per output, on the device that JAX uses.

    `layers` are dense layers, after any 3×3 convolutions of stride 2. `expected` is the value
    and a gradient for each layer.
    """
    import torch
    from backpack import backpack, extend
    from backpack.extensions import BatchL2Grad

    warnings.filterwarnings("ignore", "Full backward hook")
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # As JAX.
    arrays, modules = _in_torch_layout(layers), []
    for kernel, bias in zip(arrays[::2], arrays[1::2], strict=True):
        if kernel.ndim == 4:
            module = torch.nn.Conv2d(kernel.shape[1], kernel.shape[0], 3, stride=2, padding=1)
        else:
            module = torch.nn.Linear(*kernel.T.shape)
            modules += [torch.nn.Flatten()] * (len(modules) > 0 and modules[-2].weight.ndim == 4)
        module.weight.data, module.bias.data = torch.tensor(kernel), torch.tensor(bias)
        modules += [module, getattr(torch.nn, activation)()]
    model = extend(torch.nn.Sequential(*modules[:-1]).to(device))
    inputs = torch.tensor(np.moveaxis(np.array(x), -1, 1), device=device).contiguous()
    leaves = list(model.parameters())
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
    kernels = [gradient.cpu().numpy() for gradient in gradients[::2]]
    assert_same((value, kernels), (expected[0], _in_torch_layout(expected[1])[::2]))
    return Contender("BackPACK, " + ("tuned" if tuned else "all gradients"), call)
