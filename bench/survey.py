"""Time every public function through each interface, beside the least work of its kind.

Run it with `python -m bench.survey [name ...]`. Optimizers and links are timed in their chains.
With `--model h100` it gives each function's modelled cost under `jit` instead.
"""

import argparse
import functools
import statistics

import jax
import jax.numpy as jnp

import jaxreg
from bench import h100
from bench.catalogue import CATALOGUE, FLOORS, inputs_for
from bench.harness import times_for

SIZES = {"small": (45, 19, 27), "large": (900, 650, 1100)}
LANES = 4
NUMBERS = jnp.linspace(0.1, 0.2, LANES)


def milliseconds(call):
    jax.block_until_ready(call())
    return 1e3 * statistics.median(times_for(call, 0.12))


def timed(call, inputs):
    """Eagerly, under jit, and for each lane of a vmap and of a sweep."""
    one, lanes = jax.jit(call), jax.jit(jax.vmap(call, (0, None)))

    def run(hyper, key, inputs):
        return sum(jnp.sum(x, dtype=float) for x in jax.tree.leaves(call(hyper, inputs)))

    def sweep():
        return jaxreg.sweep(run, NUMBERS, key=0, args=(inputs,), progress=False).outputs

    return [
        milliseconds(lambda: call(0.1, inputs)),
        milliseconds(lambda: one(0.1, inputs)),
        milliseconds(lambda: lanes(NUMBERS, inputs)) / LANES,
        milliseconds(sweep) / LANES,
    ]


def model(names, shape):
    inputs = inputs_for(*shape)
    print(f"\n{shape}, modelled for an H100: ms, kernels, waits, working MB, time over its floor")

    @functools.cache
    def modelled(call):
        program = h100.compiled(lambda *args: jax.tree.leaves(call(*args)), 0.1, inputs)
        return h100.cost(program), program.memory_analysis().temp_size_in_bytes / 1e6

    for name in names:
        call, floor = CATALOGUE[name]
        cost, memory = modelled(call)
        ratio = cost.seconds / modelled(FLOORS[floor])[0].seconds
        counts = f"{cost.kernels:8}{cost.waits:6}{memory:8.0f}"
        print(f"{name:34}{1e3 * cost.seconds:9.3f}{counts}{ratio:8.1f}x {floor}")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.survey")
    parser.add_argument("names", nargs="*", metavar="name", default=CATALOGUE)
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--model", choices=["h100"])
    options = parser.parse_args()
    if options.model:
        return model(options.names, SIZES[options.size or "large"])
    for size in [options.size] if options.size else SIZES:
        shape = SIZES[size]
        inputs, floors = inputs_for(*shape), {}
        print(f"\n{size} {shape}, in ms: eager, jit, vmap and sweep per lane; jit over its floor")
        for name in options.names:
            call, floor = CATALOGUE[name]
            if floor not in floors:
                floors[floor] = timed(FLOORS[floor], inputs)
                print(f"{f'({floor})':34}", *(f"{x:9.3f}" for x in floors[floor]))
            times = timed(call, inputs)
            print(
                f"{name:34}", *(f"{x:9.3f}" for x in times), f"{times[1] / floors[floor][1]:8.1f}x"
            )


if __name__ == "__main__":
    main()
