"""Run every comparison, or those named."""

import argparse

import jax

from bench import (
    checks,
    ensembles,
    halving,
    jacobian,
    linear,
    optimizers,
    proxes,
    pure_functions,
    regularizers,
    sparsity,
    sweeps,
)
from bench.harness import measure

MODULES = (
    jacobian,
    proxes,
    sparsity,
    optimizers,
    pure_functions,
    regularizers,
    sweeps,
    halving,
    ensembles,
    checks,
    linear,
)
ROWS = {name: row for module in MODULES for name, row in module.ROWS.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=5, help="blocks for each contender")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(ROWS)}")

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print("Columns: time, compile time, temporaries, jaxreg's speed-up (range over blocks), target")
    missed = [
        comparison.title
        for name in options.names or ROWS
        for comparison in ROWS[name]()
        if not measure(comparison, options.rounds)
    ]
    print("\nMissed:", *missed or ["nothing"], sep="\n  ")


main()
