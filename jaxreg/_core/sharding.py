"""Keeping track of how arrays are spread over devices."""

from collections.abc import Sequence
from typing import Any

import jax


def explicit_sharding(array: jax.Array) -> jax.sharding.NamedSharding | None:
    """How `array` is split over an explicit mesh. On other meshes the compiler infers that."""
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def with_rows(array: jax.Array, rows: int) -> Any:
    """The type of `array` with another length on axis 0, which is then not sharded."""
    aval = jax.typeof(array)
    spec = jax.sharding.PartitionSpec(None, *aval.sharding.spec[1:])
    return aval.update(shape=(rows, *aval.shape[1:]), sharding=aval.sharding.update(spec=spec))


def vary_like(array: jax.Array, references: Sequence[Any]) -> jax.Array:
    """Under `shard_map`, give each device its own `array`, so that its gradient is not summed."""
    axes = set().union(*(aval.manual_axis_type.varying for aval in references))
    axes -= jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(axes), to="varying") if axes else array
