"""Sets of configurations to sweep."""

from typing import Any

import numpy as np

from jaxreg._core.data import as_arrays


def grid(**values: Any) -> dict[str, np.ndarray]:
    """Every combination of the values, as arrays of one length. The last name varies fastest.

    >>> jaxreg.grid(a=[1, 2], b=[0.0, 0.5])
    {'a': array([1, 1, 2, 2]), 'b': array([0. , 0.5, 0. , 0.5])}
    """
    if not values:
        raise ValueError("grid needs at least one name=values argument")
    axes = []
    for name, options in values.items():
        axis = np.atleast_1d(as_arrays(np.array(options, object), name))
        if axis.ndim != 1 or not axis.size:
            raise ValueError(f"{name} must be a non-empty list of numbers, got {options!r}")
        axes.append(axis)
    meshes = np.meshgrid(*axes, indexing="ij")
    return {name: mesh.ravel() for name, mesh in zip(values, meshes, strict=True)}
