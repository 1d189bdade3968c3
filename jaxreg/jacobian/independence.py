"""Deciding from its structure whether a model treats each example alone.

Only then may it be run on batches of one. The model is traced at two batch sizes; the axes
whose lengths differ between the traces are the batch axes. Whatever is not understood counts
as mixing, which costs time but not exactness.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._core.dtypes import is_float
from jaxreg._core.program import Op, Program, Value
from jaxreg.jacobian.primitives import CONTROL_FLOW, RELABELLING, worked_axes

_SHAPE_PARAMS = {"limit_indices", "new_sizes", "shape", "slice_sizes", "out_sharding", "sharding"}

BatchAxes = dict[Value, int]


def program_for_one_example(
    whole: Program, batch: int, trace_at: Callable[[int], Program]
) -> Program | None:
    """The program for a batch of one, if mapping it over the batch equals `whole`."""
    if batch == 1:
        return whole
    other_batch = 3 if batch == 2 else 2
    try:
        other, single = trace_at(other_batch), trace_at(1)
    except Exception:  # The model is written for one batch size, and may fail in any way.
        return None
    axes: BatchAxes = {}
    separate = _keeps_apart(whole, other, (batch, other_batch), axes) and all(
        axes.get(output) == 0 for output in whole.outputs
    )
    # Code such as `squeeze()` or `if len(x) == 1` singles out a batch of one.
    if separate and list(_outline(whole, axes, batch)) == list(_outline(single, {}, 1)):
        return single
    return None


def _keeps_apart(a: Program, b: Program, sizes: tuple[int, int], axes: BatchAxes) -> bool:
    """Whether two traces differ only in batch axes that no operation works along."""

    def alike(ours: tuple[Value, ...], theirs: tuple[Value, ...]) -> bool:
        return len(ours) == len(theirs) and all(
            _find_batch_axis(x, y, sizes, axes) for x, y in zip(ours, theirs, strict=True)
        )

    if len(a.ops) != len(b.ops) or not alike(a.outputs, b.outputs):
        return False
    for op, twin in zip(a.ops, b.ops, strict=True):
        if not (
            op.name == twin.name
            and alike(op.inputs + op.outputs, twin.inputs + twin.outputs)
            and _same_settings(op, twin)
            and _spares_batch_axis(op, axes)
        ):
            return False
        for name, bodies in op.bodies.items():
            pairs = zip(bodies, twin.bodies[name], strict=True)
            if not all(_keeps_apart(ours, theirs, sizes, axes) for ours, theirs in pairs):
                return False
    return True


def _find_batch_axis(x: Value, y: Value, sizes: tuple[int, int], axes: BatchAxes) -> bool:
    """Record the one axis that grows with the batch; refuse any other difference."""
    if len(x.shape) != len(y.shape) or not _same_constant(x.constant, y.constant):
        return False
    grown = [axis for axis in range(len(x.shape)) if x.shape[axis] != y.shape[axis]]
    if not grown:
        return True
    axes[x] = axis = grown[0]
    in_proportion = x.shape[axis] * sizes[1] == y.shape[axis] * sizes[0]
    return len(grown) == 1 and in_proportion and x.shape[axis] % sizes[0] == 0


def _same_constant(x: Any, y: Any) -> bool:
    if x is y:
        return True
    if any(z is None or isinstance(z, jax.core.Tracer) for z in (x, y)):
        return False
    return np.array_equal(x, y, equal_nan=True)


def _same_settings(op: Op, twin: Op) -> bool:
    if op.name in CONTROL_FLOW:
        return all(op.params.get(name) == twin.params.get(name) for name in ("length", "reverse"))
    # As dicts, which count an object as equal to itself even if it is a NaN fill value.
    ours, theirs = (
        {name: x.params[name] for name in x.params.keys() - _SHAPE_PARAMS - x.bodies.keys()}
        for x in (op, twin)
    )
    return ours == theirs


def _spares_batch_axis(op: Op, axes: BatchAxes) -> bool:
    batched = [(index, axes[x]) for index, x in enumerate(op.inputs) if x in axes]
    if op.name in CONTROL_FLOW:
        return True
    if not batched:
        # A batch axis may appear only as copies: no counting along it, no random draws.
        return not any(output in axes for output in op.outputs) or (
            op.name == "broadcast_in_dim"
            or (op.name == "iota" and op.params["dimension"] != axes[op.outputs[0]])
        )
    if not all(output in axes for output in op.outputs):
        return False
    if op.name == "reshape":  # The batch must stay the slowest index within its axis.
        before, after = (math.prod(x.shape[: axes[x]]) for x in (op.inputs[0], op.outputs[0]))
        return before == after and op.params["dimensions"] is None
    return all(
        (worked := worked_axes(op, index)) is not None and axis not in worked
        for index, axis in batched
    )


def _outline(program: Program, axes: BatchAxes, batch: int) -> Iterator[Any]:
    """The floating-point work done for one example, blind to where axes of length 1 stand."""

    def shape(value: Value) -> list[int]:
        return [n // batch if axis == axes.get(value) else n for axis, n in enumerate(value.shape)]

    def squeezed(value: Value) -> list[int]:
        return [size for size in shape(value) if size != 1]

    for op, _ in program.all_ops():
        if op.name in RELABELLING or not any(is_float(output.aval) for output in op.outputs):
            continue
        strides = sorted(
            math.prod(shape(x)[axis + 1 :])
            for index, x in enumerate(op.inputs)
            for axis in worked_axes(op, index) or ()
            if x.shape and x.shape[axis] != 1
        )
        if op.name == "reduce_sum" and not strides:  # How einsum drops an axis of length 1.
            continue
        constants = [x.constant for x in op.inputs if not x.shape and x.constant is not None]
        numbers = [str(c) for c in constants if not isinstance(c, jax.core.Tracer)]
        yield op.name, [squeezed(output) for output in op.outputs], strides, numbers
    yield [output.size // batch for output in program.outputs]
