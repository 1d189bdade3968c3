"""A parameter tree as a flat list of leaves that know their path and what holds them."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core.dtypes import is_array, is_float
from jaxreg._core.types import PyTree

type Mask = tuple[bool, ...]
_NEVER_TRAINED = (
    ("flax", "BatchStat"),
    ("equinox", "StateIndex"),
    ("equinox", "State"),
    ("jaxreg", "Hyperparameter"),
)


class Place(NamedTuple):
    """Where a leaf sits in its tree."""

    names: tuple[str, ...]
    owner: type | None
    is_statistic: bool

    @property
    def path(self) -> str:
        return "/".join(self.names)

    def prefix_in(self, paths: Container[tuple[str, ...]]) -> tuple[str, ...] | None:
        """The one of `paths` that leads to this leaf or to a subtree that holds it."""
        prefixes = (self.names[:depth] for depth in range(len(self.names) + 1))
        return next((prefix for prefix in prefixes if prefix in paths), None)


@dataclasses.dataclass(frozen=True)
class Leaves:
    """A flattened tree. `None` counts as a leaf, so filtered copies of a tree line up with it."""

    values: list[Any]
    places: tuple[Place, ...]
    treedef: Any

    @classmethod
    def of(cls, tree: PyTree) -> "Leaves":
        values, treedef = jax.tree.flatten(tree, is_leaf=_is_none)
        return cls(values, _places(treedef), treedef)

    @functools.cached_property
    def floats(self) -> Mask:
        """The leaves that hold real numbers. A Python float in an Equinox module is a setting."""
        return tuple(
            is_float(value)
            if is_array(value)
            else isinstance(value, float) and not is_equinox_module(place.owner)
            for value, place in zip(self.values, self.places, strict=True)
        )

    @functools.cached_property
    def trainable(self) -> Mask:
        """The float leaves that are not running statistics."""
        for value, place in zip(self.values, self.places, strict=True):
            if is_array(value) and jnp.issubdtype(value.dtype, jnp.complexfloating):
                raise ValueError(f"{place.path!r} is complex; jaxreg works on real parameters")
        return tuple(
            real and not place.is_statistic
            for real, place in zip(self.floats, self.places, strict=True)
        )

    def layers(self, mask: Mask) -> list[str]:
        """For each leaf under `mask`, the path of its container; at the top level, its own."""
        return ["/".join(place.names[:-1] or place.names) for place in pick(self.places, mask)]

    def pick(self, mask: Mask) -> list[Any]:
        return pick(self.values, mask)

    def replace(self, mask: Mask, new: Sequence[Any]) -> PyTree:
        """The tree, with `new` in place of the leaves that `mask` picks."""
        return self.treedef.unflatten(put(self.values, mask, new))

    def only(self, mask: Mask, new: Sequence[Any]) -> PyTree:
        """A tree of the same structure that holds `new` under `mask` and `None` elsewhere."""
        return self.treedef.unflatten(put([None] * len(mask), mask, new))

    def aligned(self, tree: PyTree, name: str) -> list[Any]:
        """The leaves of `tree`, which must have the same paths as these."""
        other = Leaves.of(tree)
        ours, theirs = ([place.path for place in each.places] for each in (self, other))
        if ours != theirs:
            raise ValueError(f"{name} must be a tree like params: it has {theirs}, not {ours}")
        return other.values

    def gradient(self, function: Callable[[PyTree], jax.Array]) -> list[Any]:
        """The gradient of a function of the tree, for each trainable leaf."""
        return jax.grad(lambda new: function(self.replace(self.trainable, new)))(
            self.pick(self.trainable)
        )


def pick(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [value for value, chosen in zip(values, mask, strict=True) if chosen]


def put(values: Sequence[Any], mask: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """The inverse of `pick`."""
    rest = iter(new)
    return [next(rest) if chosen else value for value, chosen in zip(values, mask, strict=True)]


def is_equinox_module(kind: Any) -> bool:
    return _inherits(kind, "equinox", "Module")


@functools.lru_cache(maxsize=1024)
def _inherits(kind: Any, package: str, name: str) -> bool:
    # By name, so that neither Flax nor Equinox has to be imported.
    return kind is not None and any(
        base.__name__ == name and base.__module__.startswith(package) for base in kind.__mro__
    )


def _is_none(value: Any) -> bool:
    return value is None


@functools.lru_cache(maxsize=128)
def _places(treedef: Any) -> tuple[Place, ...]:
    paths, _ = jax.tree.flatten_with_path(treedef.unflatten(range(treedef.num_leaves)))
    places = []
    for (keys, _), owners in zip(paths, _owners(treedef, ()), strict=True):
        names = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        is_statistic = "batch_stats" in names or any(
            _inherits(owner, *kind) for owner in owners for kind in _NEVER_TRAINED
        )
        # Flax boxes add a level that nnx.Optimizer shows to `init` and hides from `update`.
        if owners and any(_inherits(owners[-1], "flax", b) for b in ("Variable", "AxisMetadata")):
            names, owners = names[:-1], owners[:-1]
        places.append(Place(names, owners[-1] if owners else None, is_statistic))
    return tuple(places)


def _owners(treedef: Any, above: tuple[type, ...]) -> Iterator[tuple[type, ...]]:
    """For each leaf, the types of the nodes from the root down to it."""
    node = treedef.node_data()
    if node is None:
        yield above
    for child in treedef.children():
        yield from _owners(child, (*above, node[0]))
