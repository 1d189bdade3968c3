"""What an eager call pays for tracing the user's functions again, on work that takes no time."""

import jax

import jaxreg
from bench.harness import Comparison, eager, jitted
from bench.problems import classification_loss, digits, init_mlp, mlp


def repeated_calls():
    x, labels = (array[:32] for array in digits()[0])
    grid, targets = jaxreg.grid(l1=[0, 1e-3]), jax.nn.one_hot(labels, 10)

    def run(hyper, key, params):
        optimizer = jaxreg.prox_adam(1e-2, jaxreg.l1(hyper["l1"]))
        data = x, labels
        return jaxreg.fit(classification_loss, params, optimizer, data, key=key, steps=1).params

    calls = {
        "jacobian_penalty": lambda params: jaxreg.jacobian_penalty(mlp, params, x, 1.0),
        "fit": lambda params: run({"l1": 1e-3}, 0, params),
        "sweep": lambda params: jaxreg.sweep(run, grid, key=0, args=(params,)).outputs,
        "checks.weight_noise": lambda params: jaxreg.checks.weight_noise(
            mlp, params, x, targets, 1e-3, key=0, samples=8
        ),
    }
    params = init_mlp(64, 64, 10)
    for name, call in calls.items():
        yield Comparison(
            f"{name}, called again, MLP 64-64-10",
            eager("eagerly", lambda call=call: call(params)),
            [(jitted("inside the caller's jit", call, params), None)],
        )


ROWS = {"repeated-calls": repeated_calls}
