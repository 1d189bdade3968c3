"""A table of what regularization has done to each leaf."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.arguments import as_axes
from jaxreg._core.compiled import Packed
from jaxreg._core.data import as_arrays
from jaxreg._core.display import aligned, is_traced, show
from jaxreg._core.dtypes import widen
from jaxreg._core.leaves import Leaves, is_equinox_module, pick
from jaxreg._core.packing import map_stacked
from jaxreg._core.places import Place, words
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.types import PyTree
from jaxreg._core.weights import Shape, layers_of
from jaxreg.penalties.euclidean import norm
from jaxreg.penalties.grouping import GroupAxis, is_matrix, other_axes, require_axes
from jaxreg.penalties.penalty import Penalty, masks
from jaxreg.penalties.zeros import fraction_of_zeros

_STATIC = {"static": True}
_EMBEDDING_WORDS = {"embedding", "embeddings", "embed", "emb", "wte", "wpe"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """One entry in each field for each trainable leaf. A vector has 0 `units`."""

    sparsity: jax.Array
    dead_units: jax.Array
    norm: jax.Array
    paths: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata=_STATIC)
    selected: tuple[bool, ...] = dataclasses.field(metadata=_STATIC)
    units: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.norm) != 1:
            return f"Summary of {len(self.paths)} leaves, with norm={show(self.norm)}"
        zeros, dead, norms = jax.device_get((self.sparsity, self.dead_units, self.norm))
        rows = [["leaf", "shape", "selected", "zeros", "dead units", "norm"]]
        for i, (path, shape) in enumerate(zip(self.paths, self.shapes, strict=True)):
            units = f"{dead[i]}/{self.units[i]}" if self.units[i] else ""
            names = [
                path or "(root)",
                "×".join(map(str, shape)),
                "yes" if self.selected[i] else "no",
            ]
            rows.append([*names, f"{zeros[i]:.1%}", units, show(norms[i])])
        chosen = np.array(self.selected)
        sizes = np.array(list(map(math.prod, self.shapes)))[chosen]
        share = zeros[chosen][sizes > 0] @ sizes[sizes > 0] / max(sizes.sum(), 1)
        units = f"{dead[chosen].sum()}/{sum(pick(self.units, self.selected))}"
        whole = show(np.float64(math.hypot(*norms[chosen])))
        rows.append(["all selected", str(sizes.sum()), "", f"{share:.1%}", units, whole])
        return aligned(rows, "<><>>>")


def summary(params: PyTree, *, where: Where = None, group_axis: GroupAxis | None = None) -> Summary:
    """For each leaf: whether it is selected, its share of zeros, its dead units and its norm.

    `where` may also be a penalty. A unit is an index of `group_axis`, and is dead if all its
    entries are zero. By default the units are the layer's outputs, which lie on the axes that
    its bias has. Without a bias, that is the first axis in Equinox and for PyTorch's `weight`, and
    the last for embeddings and all other kernels.

    >>> jaxreg.summary({"kernel": jnp.array([[3.0, 0], [4, 0]]), "bias": jnp.ones(1)}, where="k*")
    leaf          shape  selected  zeros  dead units  norm
    bias              1  no         0.0%                 1
    kernel          2×2  yes       50.0%         1/2     5
    all selected      4            50.0%         1/2     5
    """
    leaves = Leaves.of(as_arrays(params, "params"))
    if not leaves.values:
        raise ValueError("params has no leaves")
    chosen = (
        masks(where, leaves) if isinstance(where, Penalty) else [as_selection(where).mask(leaves)]
    )
    selected = tuple(pick(list(map(any, zip(*chosen, strict=True))), leaves.trainable))
    places, ws = pick(leaves.places, leaves.trainable), leaves.pick(leaves.trainable)
    paths, shapes = tuple(place.path for place in places), tuple(map(np.shape, ws))
    rows = zip(places, ws, layers_of(places, shapes), strict=True)
    axes = tuple(_unit_axes(*row, group_axis) for row in rows)
    units = tuple(
        0 if own is None else math.prod(np.shape(w)[axis] for axis in own)
        for own, w in zip(axes, ws, strict=True)
    )
    return Summary(*_measure(ws, axes), paths, shapes, selected, units)  # type: ignore[call-arg]


def _unit_axes(
    place: Place, w: Any, layer: dict[str, Shape], group_axis: GroupAxis | None
) -> tuple[int, ...] | None:
    if not is_matrix(place.parts, np.shape(w)):
        return None
    if group_axis is None:
        return _output_axes(place, np.shape(w), layer)
    axes = as_axes("group_axis", group_axis)
    require_axes("group_axis", axes, [place.path], [w])
    return axes


def _output_axes(place: Place, shape: Shape, layer: dict[str, Shape]) -> tuple[int, ...]:
    """The axes that number a kernel's outputs, with those of stacked layers."""
    name, owner = place.parts[-1], words(place.owner.__name__ if place.owner else "")
    axes, is_equinox = tuple(range(len(shape))), is_equinox_module(place.owner)
    if is_equinox and owner == ["linear"]:
        return axes[:-1]
    named = [part for part in place.parts[:-1] if not part.isdigit()]
    is_table = len(shape) == 2 and _EMBEDDING_WORDS.intersection(
        owner if is_equinox else words("".join(named[-1:]))
    )
    is_first = ("weight" in words(name) or (is_equinox and name != "kernel")) and not is_table
    bias_name = re.sub(r"weights?|kernel|^[wW]", lambda x: "bias" if x[0][1:] else "b", name)
    if bias_name != name and bias_name in layer:
        sizes = [size for size in layer[bias_name] if size != 1] or [1]
        count = len(sizes)
        first = axes[:count]
        last = [axes[:stack] + axes[stack - count :] for stack in reversed(range(count))]
        # A transposed convolution in PyTorch has its outputs on axis 1.
        for own in [first, *last, (1,)] if is_first else [*last, first]:
            if count < len(shape) and [shape[axis] for axis in own] == sizes:
                return own
    return axes[:1] if is_first else axes[-1:]


@functools.partial(jax.jit, static_argnums=1)
def _measure(ws: list[jax.Array], axes: tuple[Any, ...]) -> list[jax.Array]:
    def measure(w: jax.Array, own: Packed) -> tuple[Any, ...]:
        units = own.unpack()
        dead = 0 if units is None else jnp.count_nonzero(jnp.all(w == 0, other_axes(units, w)))
        return fraction_of_zeros([w]), dead, norm([widen(w)], None)

    rows = map_stacked(measure, ws, list(map(Packed.of, axes)))
    return [jnp.array(column) for column in zip(*rows, strict=True)]
