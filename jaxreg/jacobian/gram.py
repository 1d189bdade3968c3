"""The norm of a factored gradient, from two small Gram matrices (Li et al. 2021).

‖Σₜ aₜ gₜᵀ‖² = Σₛₜ (aₛ·aₜ)(gₛ·gₜ). All the uses of a weight are positions of one such sum,
which brings in their cross terms.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.dtypes import wide_dtype
from jaxreg._core.program import Op
from jaxreg.jacobian.rules.factoring import Factor, Factoring

Axes = tuple[int, ...]


class Use(NamedTuple):
    """A factored use of a weight. Axis i of the operand is axis `order[i]` of the weight."""

    op: Op
    factoring: Factoring
    order: Axes

    def group(self, axes: Axes) -> Axes:
        return tuple(sorted(self.order[axis] for axis in axes))

    def groups(self) -> tuple[Axes, ...]:
        """The weight's stacked axes, then those of the two factors, in an order shared by uses."""
        return self.group(self.factoring.stacked), *(self.group(f.axes) for f in self.factors())

    def factors(self) -> list[Factor]:
        return sorted(self.factoring.factors, key=lambda factor: self.group(factor.axes))

    def matrix(self, side: int, operands: Sequence[jax.Array], cotangent: jax.Array) -> jax.Array:
        """One factor as (stack, positions, size), with the axes in the weight's own order."""
        factor, stacked = self.factors()[side], self.factoring.stacked
        stack = len(stacked)
        array = factor.read(operands, cotangent).transpose(
            *np.argsort([self.order[axis] for axis in stacked]),
            stack,
            *(stack + 1 + np.argsort([self.order[axis] for axis in factor.axes])),
        )
        shape = array.shape
        return array.reshape(math.prod(shape[:stack]), shape[stack], math.prod(shape[stack + 1 :]))


@dataclasses.dataclass(frozen=True)
class GramRoute:
    """All the uses of one weight, which split its axes in the same way."""

    uses: tuple[Use, ...]
    shape: tuple[int, ...]

    @property
    def positions(self) -> int:
        return sum(use.factoring.positions for use in self.uses)

    @property
    def footprint(self) -> int:
        """The number of elements in one Gram matrix."""
        return self._size(self.uses[0].groups()[0]) * self.positions**2

    def is_cheaper(self, directions: int) -> bool:
        """Whether this takes fewer operations than forming the gradient in each direction."""
        sizes = [self._size(group) for group in self.uses[0].groups()[1:]]
        repeats = [
            directions if any(use.factors()[side].uses_cotangent for use in self.uses) else 1
            for side in (0, 1)
        ]
        gram = self.positions * sum(n * size for n, size in zip(repeats, sizes, strict=True))
        return self.positions == 1 or gram < directions * math.prod(sizes)

    def inner(
        self,
        operands: Mapping[Op, Sequence[jax.Array]],
        left: Mapping[Op, jax.Array],
        right: Mapping[Op, jax.Array],
    ) -> jax.Array:
        """The inner product of the weight's gradients under two sets of cotangents."""

        def joined(side: int, cotangents: Mapping[Op, jax.Array]) -> jax.Array:
            parts = [use.matrix(side, operands[use.op], cotangents[use.op]) for use in self.uses]
            return jnp.concatenate([part.astype(dtype) for part in parts], axis=1)

        def gram(side: int) -> jax.Array:
            a = joined(side, left)
            b = a if right is left else joined(side, right)
            if self.footprint == 1:
                return jnp.sum(a.ravel() * b.ravel())
            return jnp.einsum("sti,sui->stu", a, b)

        dtype = np.result_type(*(wide_dtype(left[use.op]) for use in self.uses))
        return jnp.sum(gram(0) * gram(1))

    def _size(self, axes: Axes) -> int:
        return math.prod(self.shape[axis] for axis in axes)
