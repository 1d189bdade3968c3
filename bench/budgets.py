"""The work of a training step, with the most that it may cost on an accelerator."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxreg
from bench import sweeps
from bench.harness import Comparison, jitted
from bench.optimizers import stepping
from bench.problems import digits, init_mlp, normal
from bench.regularizers import optax_smoothing, smoothed

WIDTH, LAYERS = 512, 6
ON_WEIGHTS = {"where": jaxreg.weights}
# Each has its most AdamW steps on a CPU and on an accelerator, and the most waits of the host.
PENALTIES = {
    "L1": (jaxreg.l1(1e-4, **ON_WEIGHTS), 1.25, 1.25, 0),
    "group lasso": (jaxreg.group_lasso(1e-3, group_axis=-1, **ON_WEIGHTS), 2.5, 2.5, 0),
    "max-norm": (jaxreg.max_norm(1.0, group_axis=-1, **ON_WEIGHTS), 2.5, 2.5, 0),
    "the L1 ball": (jaxreg.l1_ball(1e5, **ON_WEIGHTS), 6, 4, 5),
    "top-k": (jaxreg.top_k(fraction=0.1, **ON_WEIGHTS), 6, 4, 5),
}


def transformer_parameters(*, stacked):
    """21M numbers, with the layers stacked for a `scan` or each in its own leaves."""

    def layer(seed, *stack):
        sizes = dict.fromkeys(["query", "key", "value", "out"], (WIDTH, WIDTH))
        sizes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
        norm = {"scale": jnp.ones((*stack, WIDTH)), "bias": jnp.zeros((*stack, WIDTH))}
        return {"norm_0": norm, "norm_1": norm} | {
            name: {
                "kernel": 0.04 * normal(*stack, *shape, seed=10 * seed + i),
                "bias": jnp.zeros((*stack, shape[1])),
            }
            for i, (name, shape) in enumerate(sizes.items())
        }

    layers = layer(0, LAYERS) if stacked else [layer(i) for i in range(LAYERS)]
    return {"embedding": 0.04 * normal(4000, WIDTH), "layers": layers}


def _title(work, params):
    return f"{work}, a transformer's 21M parameters in {len(jax.tree.leaves(params))} leaves"


def proximal_steps(*, stacked):
    params = transformer_parameters(stacked=stacked)
    peer = stepping("optax.adamw", optax.adamw(1e-3), params)
    for name, (penalty, on_cpu, budget, waits) in PENALTIES.items():
        ours = stepping("jaxreg", jaxreg.prox_adam(1e-3, penalty), params)
        title = _title(f"prox_adam with {name}", params)
        yield Comparison(title, ours, [(peer, 1 / on_cpu)], budget=budget, most_waits=waits)


def noisy_step():
    params = transformer_parameters(stacked=True)
    noises = {
        "jaxreg": jaxreg.add_gradient_noise(0.01, key=0, decay=0.55),
        "optax.add_noise": optax.add_noise(0.01, 0.55, key=0),
    }
    ours, peer = (stepping(n, optax.chain(x, optax.adam(1e-3)), params) for n, x in noises.items())
    title = _title("Gradient noise, then Adam", params)
    yield Comparison(title, ours, [(peer, 2)], budget=0.9, most_waits=0)


def loss_step():
    args = normal(1024, 32_000), jnp.arange(1024)
    ours = jitted("jaxreg", jax.value_and_grad(smoothed), *args)
    peer = jitted("Optax smooth_labels", jax.value_and_grad(optax_smoothing), *args)
    title = "Smoothed cross-entropy, 1024 × 32000, with the gradient"
    yield Comparison(title, ours, [(peer, 2)], budget=1.0, most_waits=0)


def vmapped_fits():
    args = sweeps.first(256), jax.random.key(0), init_mlp(64, 64, 10), *digits()
    ours, peer = (
        jitted(name, jax.vmap(run, (0, None, None, None, None)), *args)
        for name, run in {"jaxreg": sweeps.run, "a scan of AdamW steps": sweeps.scanned}.items()
    )
    title = "256 vmapped fits of 1,000 steps, digits MLP 64-64-10"
    yield Comparison(title, ours, [(peer, None)], budget=1.2, most_waits=0)


ROWS = {
    "step-prox": functools.partial(proximal_steps, stacked=True),
    "step-noise": noisy_step,
    "step-loss": loss_step,
    "step-fit": vmapped_fits,
    "step-prox-unstacked": functools.partial(proximal_steps, stacked=False),
}
