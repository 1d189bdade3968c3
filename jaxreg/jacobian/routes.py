"""Choosing, for each weight, between the Gram route and the general one."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from jaxreg._core.dtypes import is_float
from jaxreg._core.program import Op, Program, Value
from jaxreg.jacobian.gram import Axes, GramRoute, Use
from jaxreg.jacobian.rules import RULES

_SAME_LAYOUT = {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
_NEW_LAYOUT = {"broadcast_in_dim", "reshape", "squeeze"}

Readers = Mapping[Value, list[tuple[Op, int]]]


def plan(program: Program, weights: Sequence[Value], directions: int) -> list[GramRoute | None]:
    """A Gram route for each weight that has one worth taking, `None` for the general route."""
    readers: Readers = collections.defaultdict(list)
    for op in program.ops:
        for index, value in enumerate(op.inputs):
            readers[value].append((op, index))
    routes = [_gram_route(program, readers, weight) for weight in weights]
    return [route if route and route.is_cheaper(directions) else None for route in routes]


def _gram_route(program: Program, readers: Readers, weight: Value) -> GramRoute | None:
    uses, layouts = [], set()
    for view, layout, order in _views(readers, weight):
        if view in program.outputs:
            return None
        for op, index in readers[view]:
            if _is_view(op):
                continue
            factoring = RULES[op.name](op, index) if op.name in RULES else None
            if factoring is None:
                return None
            uses.append(Use(op, factoring, order))
            layouts.add(layout)
    if len(layouts) != 1 or len({use.groups() for use in uses}) != 1:
        return None
    return GramRoute(tuple(uses), layouts.pop().shape)


def _views(readers: Readers, weight: Value) -> Iterator[tuple[Value, Value, Axes]]:
    """Each value that only rearranges `weight`, as a transpose of its latest reshape."""
    pending = [(weight, weight, tuple(range(len(weight.shape))))]
    while pending:
        value, layout, order = pending.pop()
        yield value, layout, order
        for op in (op for op, _ in readers[value] if _is_view(op)):
            view = op.outputs[0]
            if op.name == "transpose":
                pending.append((view, layout, tuple(order[a] for a in op.params["permutation"])))
            elif op.name in _SAME_LAYOUT:
                pending.append((view, layout, order))
            else:
                pending.append((view, view, tuple(range(len(view.shape)))))


def _is_view(op: Op) -> bool:
    return (
        (op.name == "transpose" or op.name in _SAME_LAYOUT | _NEW_LAYOUT)
        and is_float(op.outputs[0].aval)
        and op.outputs[0].size == op.inputs[0].size
    )
