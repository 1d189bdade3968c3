"""What a rule says: that one use of a weight has a gradient of the form Σₜ rowsₜ ⊗ columnsₜ."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax

from jaxreg._core.program import Op


class Factor(NamedTuple):
    """One side of the outer products.

    `read(operands, cotangent)` takes the operation's operands and the cotangent of its output.
    It returns an array of shape (*stacked axes, positions, *axes), sized as in the weight.
    """

    axes: tuple[int, ...]
    read: Callable[[Sequence[jax.Array], jax.Array], jax.Array]
    uses_cotangent: bool


class Factoring(NamedTuple):
    """A weight's axes in three groups. Each index of the `stacked` ones has its own matrix."""

    stacked: tuple[int, ...]
    positions: int
    factors: tuple[Factor, Factor]


Rule: TypeAlias = Callable[[Op, int], Factoring | None]
"""`rule(op, index)` factors the gradient of operand `index`, or declines with `None`."""
