"""A function's jaxpr as a flat list of operations. All knowledge of jaxpr internals is here."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxreg._core.types import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array in a program: its type and, if it is a constant, its contents."""

    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One application of a primitive."""

    equation: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @functools.cached_property
    def bodies(self) -> dict[str, list["Program"]]:
        """The programs inside a loop, a branch or a custom derivative, by parameter name."""
        found = {}
        for name, param in self.params.items():
            parts = param if isinstance(param, tuple) else (param,)
            if parts and all(isinstance(part, core.Jaxpr | core.ClosedJaxpr) for part in parts):
                found[name] = [Program.of(part).pruned() for part in parts]
        return found

    def apply(self, operands: Sequence[Any]) -> list[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return list(result) if primitive.multiple_results else [result]


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations in order, with calls of `jit` and `remat` written out in place."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def of(cls, jaxpr: Any, inlined: tuple[str, ...] = ("jit", "remat2")) -> "Program":
        inputs = tuple(Value(var.aval) for var in _open(jaxpr).invars)
        ops: list[Op] = []
        outputs = _flatten(jaxpr, inputs, ops, inlined)
        return cls(inputs, tuple(ops), outputs)

    def pruned(self) -> "Program":
        """Without the operations that no output depends on."""
        needed, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if op.equation.effects or needed.intersection(op.outputs):
                ops.append(_without_idle_starts(op))
                needed.update(ops[-1].inputs)
        return dataclasses.replace(self, ops=tuple(reversed(ops)))

    def downstream(self, sources: Sequence[Value]) -> set[Value]:
        """`sources` and every value computed from them."""
        reached = set(sources)
        for op in self.ops:
            if reached.intersection(op.inputs):
                reached.update(op.outputs)
        return reached

    def all_ops(self, repeats: int = 1) -> Iterator[tuple[Op, int]]:
        """Every operation, nested ones too, with the number of times that scans repeat it."""
        for op in self.ops:
            yield op, repeats
            for bodies in op.bodies.values():
                for body in bodies:
                    yield from body.all_ops(repeats * op.params.get("length", 1))

    def footprint(self) -> int:
        """The number of elements computed: an upper estimate of what a gradient stores."""
        return sum(n * value.size for op, n in self.all_ops() for value in op.outputs)

    def run(
        self,
        arguments: Sequence[Any],
        apply: Callable[[Op, Sequence[Any]], list[Any]] = Op.apply,
    ) -> list[Any]:
        """Evaluate the program, with `apply` in charge of each operation."""
        known = dict(zip(self.inputs, arguments, strict=True))

        def read(values: Sequence[Value]) -> list[Any]:
            return [known.get(value, value.constant) for value in values]

        for op in self.ops:
            known.update(zip(op.outputs, apply(op, read(op.inputs)), strict=True))
        return read(self.outputs)


def trace(
    function: Callable[..., PyTree], *args: PyTree, inlined: tuple[str, ...] = ("jit", "remat2")
) -> tuple[Program, Any]:
    """The program of `function` on the leaves of `args`, and the structure of its result."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*args)
    return Program.of(jaxpr, inlined), jax.tree.structure(result)


def _without_idle_starts(op: Op) -> Op:
    """A dynamic slice starts at 0 on an axis that it covers, whatever its index computes to."""
    arrays = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(op.name)
    if arrays is None:
        return op
    window = op.outputs[0] if arrays == 1 else op.inputs[1]
    starts = (
        Value(start.aval, np.zeros((), start.aval.dtype)) if taken == size else start
        for start, taken, size in zip(
            op.inputs[arrays:], window.shape, op.inputs[0].shape, strict=True
        )
    )
    return dataclasses.replace(op, inputs=(*op.inputs[:arrays], *starts))


def _open(jaxpr: Any) -> Any:
    # JAX 0.10 wraps a jaxpr and its constants in a ClosedJaxpr; later versions have one class.
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def _flatten(
    jaxpr: Any, inputs: tuple[Value, ...], ops: list[Op], inlined: tuple[str, ...]
) -> tuple[Value, ...]:
    body = _open(jaxpr)
    known = dict(zip(body.invars, inputs, strict=True))
    for var, constant in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        known[var] = Value(var.aval, constant)

    def read(atoms: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(
            Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else known[atom]
            for atom in atoms
        )

    for equation in body.eqns:
        if equation.primitive.name in inlined:
            outputs = _flatten(equation.params["jaxpr"], read(equation.invars), ops, inlined)
        else:
            outputs = tuple(Value(var.aval) for var in equation.outvars)
            ops.append(Op(equation, read(equation.invars), outputs))
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(body.outvars)
