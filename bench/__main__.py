"""Run every comparison, or those named. With `--model h100`, model them instead of timing them."""

import argparse

import jax

from bench import (
    budgets,
    checks,
    ensembles,
    halving,
    harness,
    jacobian,
    linear,
    optimizers,
    proxes,
    pure_functions,
    regularizers,
    repeated_calls,
    sparsity,
    sweeps,
)


def rows_of(*modules):
    return {name: row for module in modules for name, row in module.ROWS.items()}


# In these, jaxreg and a peer are each one compiled program, which is what a model can cost.
COMPILED = rows_of(budgets, jacobian, proxes, optimizers, pure_functions, regularizers, checks)
COMPILED["fit"] = sweeps.single_fits
ROWS = COMPILED | rows_of(sparsity, sweeps, repeated_calls, halving, ensembles, linear)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=5, help="blocks for each contender")
    parser.add_argument(
        "--model", choices=["h100"], help="needs JAX_PLATFORMS=cpu and the h100 extra"
    )
    options = parser.parse_args()
    rows, harness.is_modelling = COMPILED if options.model else ROWS, bool(options.model)
    if unknown := set(options.names) - set(rows):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(rows)}")

    if options.model:
        print(f"JAX {jax.__version__}, modelled for an H100. Nothing here is a timing.")
        print("Columns: modelled time, kernels, waits, working memory, jaxreg's time over it")
    else:
        print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
        print("Columns: time, compile time, temporaries, jaxreg's speed-up (range), target")
    missed = [
        comparison.title
        for name in options.names or rows
        for comparison in rows[name]()
        if not harness.report(comparison, options.rounds)
    ]
    print("\nMissed:", *missed or ["nothing"], sep="\n  ")


main()
