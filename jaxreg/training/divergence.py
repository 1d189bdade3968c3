"""How `sweep` learns that a configuration diverged.

A model of NaNs still has an error rate, so outputs alone cannot tell. `fit` therefore labels
its flag in the traced program, where `sweep` finds it whatever `run` returns.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxreg._core.compiled import Packed
from jaxreg._core.dtypes import is_array, is_float
from jaxreg._core.leaves import Leaves, is_equinox_module
from jaxreg._core.program import trace
from jaxreg._core.types import PyTree

_LABEL = "jaxreg.diverged"


def announce(diverged: jax.Array) -> jax.Array:
    return checkpoint_name(diverged, _LABEL)


def any_of(test: Callable[[jax.Array], jax.Array], tree: PyTree) -> jax.Array:
    """Whether `test` holds for any floating-point entry of `tree`."""
    return _any([test(x) for x in jax.tree.leaves(tree) if is_array(x) and is_float(x)])


def run_watched(run: Callable[[], PyTree], hyper: PyTree) -> tuple[PyTree, jax.Array]:
    """`run()` for the settings `hyper`, and whether it diverged."""
    program, structure = trace(lambda: Packed.of(_numbers_as_arrays(run())), opened=("jit",))
    labelled = [op for op in program.ops if op.is_labelled(_LABEL)]
    watched = (*program.outputs, *(op.outputs[0] for op in labelled))
    results = dataclasses.replace(program, outputs=watched).run([])
    packed = structure.unflatten(map(jnp.asarray, results[: len(program.outputs)]))

    outputs = Leaves.of(packed.unpack())
    reported = outputs.pick(tuple(place.names[-1:] == ("diverged",) for place in outputs.places))
    # An infinite setting, such as a radius, may come back in the outputs.
    overflowed = any_of(jnp.isinf, packed) & ~any_of(jnp.isinf, hyper)
    flags = [*results[len(program.outputs) :], *reported, any_of(jnp.isnan, packed), overflowed]
    return packed.unpack(), _any(flags)


def _numbers_as_arrays(outputs: PyTree) -> PyTree:
    """Python numbers are stacked like any output, unless they are an Equinox module's settings."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, int | float) else leaf,
        outputs,
        is_leaf=lambda node: is_equinox_module(type(node)),
    )


def _any(flags: Sequence[jax.Array]) -> jax.Array:
    return jnp.array([jnp.any(flag) for flag in flags], bool).any()
