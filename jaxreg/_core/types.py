"""Names for the things that cross the public interface."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax

PyTree: TypeAlias = Any
Number: TypeAlias = float | jax.Array
Key: TypeAlias = int | jax.Array
Mode: TypeAlias = Literal["min", "max"]
ApplyFn: TypeAlias = Callable[[PyTree, PyTree], PyTree]
RandomApplyFn: TypeAlias = Callable[[PyTree, PyTree, Any], PyTree]
LossFn: TypeAlias = Callable[[PyTree, PyTree, Any], Any]
MetricFn: TypeAlias = Callable[[PyTree, PyTree], jax.Array]
