"""Running one function for many configurations, as one compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg._core.arguments import count
from jaxreg._core.chunks import map_in_chunks
from jaxreg._core.compiled import Packed, compiled
from jaxreg._core.data import as_arrays, example_count
from jaxreg._core.keys import as_key
from jaxreg._core.leaves import is_equinox_module
from jaxreg._core.types import Key, PyTree
from jaxreg.training.divergence import run_watched
from jaxreg.training.results import SweepResult


def sweep(
    run: Callable[..., PyTree],
    hyperparams: PyTree,
    *,
    key: Key,
    args: tuple[Any, ...] = (),
    chunk_size: int | None = None,
) -> SweepResult:
    """Call `run(hyper, key, *args)` for each row of `hyperparams`, under `vmap`.

    Every configuration gets the same typed key, so they differ by `hyper` alone. Pass data in
    `args`: a closure would compile it in as constants. `chunk_size` bounds memory by running at
    most that many configurations at a time.

    A configuration has diverged if a `fit` inside `run` did, if an output is NaN or infinite,
    or if an output named `diverged` is true.

    >>> def run(hyper, key):
    ...     return {"error": (hyper["x"] - 2) ** 2}
    >>> jaxreg.sweep(run, jaxreg.grid(x=[1.0, 2.5, 4.0]), key=0).best("error")
    Configuration 1: {x: 2.5} -> {error: 0.25}
    """
    if not isinstance(args, tuple | list):
        raise ValueError("args must be a tuple; for one argument write args=(data,)")
    if hasattr(hyperparams, "columns"):  # As one array, a DataFrame would lose its names.
        hyperparams = dict(hyperparams)
    hyperparams = as_arrays(hyperparams, "hyperparams")
    configurations = example_count(hyperparams, "hyperparams")
    limit = configurations if chunk_size is None else count("chunk_size", chunk_size)
    outputs, diverged = _sweep(run, hyperparams, as_key(key), as_arrays(tuple(args), "args"), limit)
    return SweepResult(hyperparams, outputs, diverged)


@compiled
def _sweep(
    run: Callable[..., PyTree], hyperparams: PyTree, key: jax.Array, args: PyTree, limit: int
) -> tuple[PyTree, jax.Array]:
    def one(hyper: PyTree) -> Packed:
        return Packed.of(_numbers_as_arrays(run(hyper, key, *args)))

    lanes = jax.vmap(lambda hyper: run_watched(one, hyper))
    outputs, diverged = map_in_chunks(lanes, hyperparams, limit)
    return outputs.unpack(), diverged


def _numbers_as_arrays(outputs: PyTree) -> PyTree:
    """Python numbers are stacked like any output, unless they are an Equinox module's settings."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, int | float) else leaf,
        outputs,
        is_leaf=lambda node: is_equinox_module(type(node)),
    )
