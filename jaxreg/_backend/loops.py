"""Loops whose last round is shorter than the others, without a wait for the host in each step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreg._backend.platform import is_cpu
from jaxreg._core.types import PyTree

type Steps = Callable[[int, jax.Array | None], tuple[PyTree, PyTree]]


def full_or_short(run: Steps, full: int, short: int, is_short: jax.Array) -> tuple[PyTree, PyTree]:
    """Run `full` steps or, if `is_short`, `short` of them.

    `run(length, most)` scans `length` steps, and skips those from `most` on unless that is `None`.
    It returns a carry, and records that have a row for each step. Skipped steps record zeros.
    """
    if is_cpu():  # A branch in each step is free, and the step is compiled only once.
        return run(full, jnp.where(is_short, short, full).astype("int32"))

    def padded() -> tuple[PyTree, PyTree]:
        carry, records = run(short, None)
        return carry, jax.tree.map(lambda x: jnp.pad(x, (0, full - short)), records)

    return jax.lax.cond(is_short, padded, lambda: run(full, None))
