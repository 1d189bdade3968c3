"""Keeping predictions (n, 1) and targets (n,) from broadcasting to n×n inside a user's loss."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxreg._core.data import squeezed_shape
from jaxreg._core.dtypes import is_array
from jaxreg._core.program import Program, trace
from jaxreg._core.sharding import with_rows
from jaxreg._core.types import PyTree

_DIFFERENCES = {"sub", "eq", "ne"}
_COMPARISONS = _DIFFERENCES | {"add", "mul", "div", "lt", "le", "gt", "ge"}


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


def warn_if_crossed(program: Program) -> None:
    """For a function that is not a loss, and whose targets jaxreg cannot tell from other data."""
    matrices = [x for x in program.inputs if len(squeezed_shape(x.aval)) > 1]
    vectors = [x for x in program.inputs if len(squeezed_shape(x.aval)) == 1]
    predicted = program.downstream(matrices)
    for meeting in _between(
        program, program.downstream(vectors) - predicted, predicted, _DIFFERENCES
    ):
        if (rows := max(meeting.given, default=1)) > 1 and meeting.is_crossed(rows):
            warnings.warn(
                f"run compares a column of {rows} values with a vector, which gives "
                f"{rows}×{rows} pairs and so a wrong score. Unless that is meant, ravel the column",
                stacklevel=4,
            )


def _meetings(function: Callable[..., Any], params: PyTree, batch: PyTree) -> list[_Meeting]:
    program, _ = trace(function, params, batch)
    predicted = program.downstream(program.inputs[: len(jax.tree.leaves(params))])
    given = program.downstream(program.inputs[-1:]) - predicted
    return _between(program, given, predicted, _COMPARISONS)


def _between(program: Program, given: Any, predicted: Any, names: set[str]) -> list[_Meeting]:
    return [
        _Meeting(a.shape, b.shape)
        for op in program.ops
        if op.name in names
        for a, b in (op.inputs, op.inputs[::-1])
        if a in given and b in predicted
    ]
