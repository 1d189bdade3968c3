"""Which devices a sweep runs on, and how arrays get to and from them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreg._core.keys import as_raw_keys, as_typed_keys
from jaxreg._core.types import PyTree
from jaxreg.training.sweeps.kernel import AXIS


def mesh_for(devices: Sequence[Any] | None, most: int, shared: PyTree) -> jax.sharding.Mesh | None:
    """A mesh of at most `most` devices; `None` leaves the placing to JAX."""
    arrays = [x for x in jax.tree.leaves(shared) if isinstance(x, jax.Array)]
    is_placed = any(len(x.sharding.device_set) > 1 for x in arrays)
    if devices is None and (is_placed or not jax.sharding.get_abstract_mesh().empty):
        return None  # The user spreads each configuration over the devices.
    chosen = list(jax.devices() if devices is None else devices)
    if not chosen:
        raise ValueError("devices must list at least one device")
    if jax.process_count() == 1:  # Across processes, each must take part in every chunk.
        chosen = chosen[:most]
    if len(chosen) == 1 and (devices is None or chosen == jax.devices()[:1]):
        return None
    return jax.sharding.Mesh(chosen, (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))


def placed(tree: PyTree, mesh: jax.sharding.Mesh | None, *axes: str) -> PyTree:
    """On the mesh: whole on each device, or split along `axes`. All processes hold `tree`."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = jax.NamedSharding(mesh, jax.P(*axes))
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def place(x: np.ndarray) -> jax.Array:  # device_put would compare the processes' copies.
        return jax.make_array_from_callback(x.shape, sharding, lambda part: x[part])

    return as_typed_keys(jax.tree.map(place, fetched(as_raw_keys(tree))))


def fetched(tree: PyTree) -> PyTree:
    """As NumPy arrays, in every process."""
    if all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def agreed(value: Any) -> Any:
    """The first process's value, since all must take the same steps."""
    return value if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(value)
