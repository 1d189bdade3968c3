"""Applying the slope of an elementwise function to each cotangent in one product.

JAX pulls a cotangent g back through `tanh` or `gelu` as a chain such as g·a + (g·b)·c. With many
directions it is far cheaper to work out a + b·c once, and the same goes for its own gradient.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg._core.program import Op, Value


class Slopes:
    """An `apply` for one run of a program. It leaves unused products behind, to be pruned."""

    def __init__(self, varying: Collection[Value]) -> None:
        self._varying = varying
        self._scaled: dict[Value, tuple[Any, Any]] = {}

    def __call__(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        varies = [value in self._varying for value in op.inputs]
        # In float16 a slope may overflow although its product with a cotangent does not.
        if (
            op.name not in ("mul", "add_any")
            or not any(varies)
            or op.outputs[0].aval.dtype == np.float16
        ):
            return op.apply(operands)
        one = jnp.ones((), op.outputs[0].aval.dtype)
        pairs = [
            self._scaled.get(value, (x, one)) for value, x in zip(op.inputs, operands, strict=True)
        ]
        if op.name == "mul" and not all(varies):
            (base, slope), factor = pairs[varies.index(True)], operands[varies.index(False)]
            slope = factor if slope is one else slope * factor
        elif op.name == "add_any" and pairs[0][0] is pairs[1][0]:
            base, slope = pairs[0][0], pairs[0][1] + pairs[1][1]
        else:
            return op.apply(operands)
        self._scaled[op.outputs[0]] = base, slope
        return [base * slope]
