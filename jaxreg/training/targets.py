"""Keeping predictions (n, 1) and targets (n,) from broadcasting to n×n inside a user's loss."""

from collections.abc import Callable
from typing import Any

import jax

from jaxreg._core.dtypes import is_array
from jaxreg._core.program import trace, with_rows
from jaxreg._core.types import PyTree

Shape = tuple[int, ...]
_COMPARISONS = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}


def match_targets(
    function: Callable[[PyTree, PyTree], Any], params: PyTree, data: PyTree, rows: int
) -> PyTree:
    """`data`, with vector or column targets in the layout that `function(params, batch)` needs.

    They change only if `function` crosses them with its predictions, and the other layout
    makes them meet row by row. A pairwise loss that is written out as one is left alone.
    """
    inputs, targets = data
    if not is_array(targets) or targets.shape[1:] not in ((), (1,)) or rows == 1:
        return data
    flipped = targets.ravel() if targets.ndim == 2 else targets[:, None]

    def meetings(targets: jax.Array) -> set[Shape]:
        batch = jax.tree.map(lambda x: with_rows(x, rows), (inputs, targets))
        return _meetings(function, params, batch)

    try:
        if (rows, rows) not in meetings(targets):
            return data
    except (TypeError, ValueError, AssertionError):
        if targets.ndim == 1:
            return data
        # Optax's losses refuse a column of labels; a vector may pass.
    try:
        return (inputs, flipped) if not meetings(flipped) else data
    except (TypeError, ValueError, AssertionError):
        return data  # Training raises the error that belongs to the data as given.


def _meetings(function: Callable[[PyTree, PyTree], Any], params: PyTree, batch: Any) -> set[Shape]:
    """The shapes of results in which targets and predictions each broadcast over the other."""
    program, _ = trace(function, params, batch)
    predicted = program.downstream(program.inputs[: len(jax.tree.leaves(params))])
    given = program.downstream(program.inputs[-1:]) - predicted
    return {
        op.outputs[0].shape
        for op in program.ops
        if op.name in _COMPARISONS
        and given.intersection(op.inputs)
        and predicted.intersection(op.inputs)
        and all(operand.size < op.outputs[0].size for operand in op.inputs)
    }
