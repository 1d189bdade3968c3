"""Run every comparison, or those named."""

import argparse

import jax

from bench import checks, jacobian, optimizers, pure_functions, sweeps
from bench.harness import measure

ROWS = {**jacobian.ROWS, **optimizers.ROWS, **pure_functions.ROWS, **sweeps.ROWS, **checks.ROWS}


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
