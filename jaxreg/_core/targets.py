"""Keeping predictions (n, 1) and targets (n,) from broadcasting to n×n inside a user's loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxreg._core.dtypes import is_array
from jaxreg._core.program import trace
from jaxreg._core.sharding import with_rows
from jaxreg._core.types import PyTree

_COMPARISONS = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}


class _Meeting(NamedTuple):
    """The shapes in an elementwise operation between targets and predictions."""

    given: tuple[int, ...]
    predicted: tuple[int, ...]

    def is_crossed(self, rows: int) -> bool:
        return set(self) == {(rows, 1), (1, rows)}

    def is_row_by_row(self) -> bool:
        return (self.given == self.predicted and len(self.given) <= 2) or () in self


def match_targets(
    function: Callable[[PyTree, PyTree], Any], params: PyTree, data: PyTree, rows: int | None = None
) -> PyTree:
    """`data`, with vector or column targets in the layout that `function(params, batch)` needs.

    They change only if `function` refuses them or crosses them with its predictions, and the
    other layout makes them meet row by row. A loss written out as pairwise is left alone. `rows` is
    the size of a batch, by default all.
    """
    inputs, targets = data
    if not is_array(targets) or targets.shape[1:] not in ((), (1,)):
        return data
    size = rows or len(targets)

    def meetings(targets: jax.Array) -> list[_Meeting] | None:
        try:
            batch = jax.tree.map(lambda x: with_rows(x, size), (inputs, targets))
            return _meetings(function, params, batch)
        except (TypeError, ValueError, AssertionError):
            return None  # If neither layout works, training raises this for the data as given.

    found = meetings(targets)
    if found is not None and not any(meeting.is_crossed(size) for meeting in found):
        return data
    flipped = targets.ravel() if targets.ndim == 2 else targets[:, None]
    found = meetings(flipped)
    fits = found is not None and all(meeting.is_row_by_row() for meeting in found)
    return (inputs, flipped) if fits else data


def _meetings(function: Callable[..., Any], params: PyTree, batch: PyTree) -> list[_Meeting]:
    program, _ = trace(function, params, batch)
    predicted = program.downstream(program.inputs[: len(jax.tree.leaves(params))])
    given = program.downstream(program.inputs[-1:]) - predicted
    return [
        _Meeting(a.shape, b.shape)
        for op in program.ops
        if op.name in _COMPARISONS
        for a, b in (op.inputs, op.inputs[::-1])
        if a in given and b in predicted
    ]
