"""Arithmetic runs in at least float32; results go back to the dtype that they came in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_float(value: Any) -> bool:
    """Whether an array or a description of one holds real floating-point numbers."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def is_key(value: Any) -> bool:
    """Whether `value` is an array of typed random keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def require_in_range(name: str, array: np.ndarray, dtype: Any = None) -> None:
    """Raise if a cast to `dtype` would wrap an integer round, or make a finite number infinite.

    By default `dtype` is the one that JAX would give the array: 32 bits, unless in 64-bit mode.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype) if dtype is None else np.dtype(dtype)
    if dtype.itemsize >= array.dtype.itemsize or dtype.kind not in "iuf" or not array.size:
        return
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if limits.min <= array.min() and array.max() <= limits.max:
        return
    outside = array[np.isfinite(array) & ((array < limits.min) | (array > limits.max))]
    if outside.size:
        remedy = (
            "Rescale it"
            if dtype.kind == "f"
            else "Convert measurements to floats, renumber identifiers, give seeds as uint32"
        )
        raise ValueError(
            f"{name} holds {outside[0]}, which overflows {dtype}, the type that JAX would use "
            f"for it. {remedy}, or turn on jax_enable_x64"
        )


def wide_dtype(value: Any) -> np.dtype:
    """float64 for float64 values, float32 for everything else."""
    dtype = jnp.result_type(value)
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def wide_type(value: Any, shape: tuple[int, ...] | None = None) -> Any:
    """A stand-in for `widen(value)` to trace with, or for such an array of another shape."""
    return jax.ShapeDtypeStruct(jnp.shape(value) if shape is None else shape, wide_dtype(value))


def widen(value: Any) -> jax.Array:
    return jnp.asarray(value, wide_dtype(value))


def widened(tree: Any) -> Any:
    """`widen` on the float arrays of a tree."""
    return jax.tree.map(lambda x: widen(x) if is_array(x) and is_float(x) else x, tree)


def cast_like(value: Any, reference: Any) -> jax.Array:
    return jnp.asarray(value, jnp.result_type(reference))


def total(terms: list[jax.Array]) -> jax.Array:
    """The sum of arrays, in the widest of their dtypes."""
    dtype = np.result_type(np.float32, *map(wide_dtype, terms))
    return sum((term.astype(dtype) for term in terms), jnp.zeros((), dtype))


@jax.custom_jvp
def root(x: jax.Array) -> jax.Array:
    """A square root whose gradient at 0 is finite, so that training can be differentiated."""
    return jnp.sqrt(x)


root.defjvps(lambda change, y, _: change * jnp.where(y == 0, 0, 0.5 / jnp.where(y == 0, 1, y)))
