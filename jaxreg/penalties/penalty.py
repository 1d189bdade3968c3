"""`Penalty`: terms, each on its own selection of leaves."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxreg._core.arguments import nonnegative_array
from jaxreg._core.data import as_arrays
from jaxreg._core.dtypes import cast_like, is_array, total, widen
from jaxreg._core.leaves import Leaves, pick
from jaxreg._core.selection import Selection
from jaxreg._core.types import PyTree
from jaxreg.penalties.terms import Term, prox_of_sum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Penalty:
    """A function of the parameters with an exact proximal step. Add penalties with `+`.

    It is an immutable pytree whose leaves are its strengths.
    """

    terms: tuple[Term, ...]
    selections: tuple[Selection, ...] = dataclasses.field(metadata={"static": True})

    def value(self, params: PyTree) -> jax.Array:
        """The penalty, as a scalar of at least float32."""
        leaves = Leaves.of(as_arrays(params, "params"))
        terms = self.terms_by_leaf(leaves)
        mask = tuple(map(bool, terms))
        return _value(pick(terms, mask), leaves.pick(mask))

    def prox(self, params: PyTree, step: PyTree) -> PyTree:
        """argmin_v Σ (v - params)² / (2·step) + value(v).

        `step` is a scalar, or a tree like `params` that gives each coordinate its own step.
        """
        leaves = Leaves.of(as_arrays(params, "params"))
        terms = self.terms_by_leaf(leaves)
        mask = tuple(map(bool, terms))
        steps = _steps(leaves, mask, as_arrays(step, "step"))
        return leaves.replace(mask, _prox(pick(terms, mask), leaves.pick(mask), steps))

    def terms_by_leaf(self, leaves: Leaves) -> list[list[Term]]:
        """For each leaf, the terms that select it."""
        masks = [selection.mask(leaves) for selection in self.selections]
        return [pick(self.terms, chosen) for chosen in zip(*masks, strict=True)]

    def __add__(self, other: "Penalty") -> "Penalty":
        if not isinstance(other, Penalty):
            return NotImplemented
        return Penalty(self.terms + other.terms, self.selections + other.selections)

    def __radd__(self, other: int) -> "Penalty":
        """Lets the built-in `sum`, which starts from 0, add penalties."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return " + ".join(
            f"{type(term).__name__.lower()}({term.strength}, where={selection!r})"
            for term, selection in zip(self.terms, self.selections, strict=True)
        )


def require_penalty(penalty: Any) -> None:
    if not isinstance(penalty, Penalty):
        raise ValueError(f"penalty must be a Penalty such as jaxreg.l1(1e-4), got {penalty!r}")


@jax.jit
def _value(terms: list[list[Term]], arrays: list[jax.Array]) -> jax.Array:
    return total([t.value(widen(w)) for own, w in zip(terms, arrays, strict=True) for t in own])


@jax.jit
def _prox(terms: list[list[Term]], arrays: list[jax.Array], steps: list[Any]) -> list[jax.Array]:
    return [
        cast_like(prox_of_sum(own, widen(w), cast_like(step, widen(w))), w)
        for own, w, step in zip(terms, arrays, steps, strict=True)
    ]


def _steps(leaves: Leaves, mask: tuple[bool, ...], step: PyTree) -> list[Any]:
    if isinstance(step, int) or (is_array(step) and step.ndim == 0):
        return [nonnegative_array("step", step)] * sum(mask)
    steps = [nonnegative_array("step", each) for each in pick(leaves.aligned(step, "step"), mask)]
    for each, w, place in zip(steps, leaves.pick(mask), pick(leaves.places, mask), strict=True):
        sizes = zip(each.shape[::-1], np.shape(w)[::-1], strict=False)
        if each.ndim > np.ndim(w) or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise ValueError(f"step has shape {each.shape} at {place.path!r}, not {np.shape(w)}")
    return steps
