"""Choosing one point of a path by its validation error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linear.results import Fit


def chosen(path: Fit, error: Any, stderr: Any, simplest: bool) -> Fit:
    """Of the fits with the least error, or within its standard error of that, the strongest."""
    if error.ndim == 0:
        return path
    if error.ndim > 1:
        raise ValueError("these are the results of a vmap; call best inside it, or vmap best")
    xp = jnp if isinstance(error, jax.Array) else np
    error = xp.where(xp.isnan(error), xp.inf, error)
    index = xp.argmin(error)
    is_close = error <= error[index] + (stderr[index] if simplest else 0)
    return path[xp.argmax(xp.where(is_close, path.strength, -1))]
