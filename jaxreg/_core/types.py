"""Names for the things that cross the public interface."""

from collections.abc import Callable
from typing import Any, Literal

import jax

type PyTree = Any
type Number = float | jax.Array
type Key = int | jax.Array
type Mode = Literal["min", "max"]
type ApplyFn = Callable[[PyTree, PyTree], PyTree]
type RandomApplyFn = Callable[[PyTree, PyTree, Any], PyTree]
type LossFn = Callable[[PyTree, PyTree, Any], Any]
type MetricFn = Callable[[PyTree, PyTree], jax.Array]
