"""What the public functions measure, from their arguments to the engine and across devices."""

from typing import Literal, NamedTuple

import jax

from jaxreg._backend.convolutions import with_quick_convolutions
from jaxreg._core.arguments import count
from jaxreg._core.compiled import Packed, compiled
from jaxreg._core.data import as_arrays, example_count
from jaxreg._core.dtypes import cast_like, is_array
from jaxreg._core.keys import Stream, stream
from jaxreg._core.leaves import Leaves, Mask
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.sharding import AxisName, vary_like, with_mean_gradient, with_rows_inferred
from jaxreg._core.types import ApplyFn, Key, Number, PyTree
from jaxreg.jacobian.engine import Curvature, Jacobian
from jaxreg.jacobian.losses import Loss, LossSurface, example_losses
from jaxreg.jacobian.probes import Probes

type Kind = Literal["weights", "inputs", "gauss-newton", "loss gradient"]


class Quantity(NamedTuple):
    """A squared norm or a trace that each example of a batch has."""

    kind: Kind
    apply_fn: ApplyFn
    params: PyTree
    inputs: PyTree
    selected: Mask
    loss: Loss | None
    targets: PyTree

    @classmethod
    def of(
        cls,
        kind: Kind,
        apply_fn: ApplyFn,
        params: PyTree,
        inputs: PyTree,
        where: Where,
        loss: Loss | None = None,
        targets: PyTree = None,
    ) -> "Quantity":
        params, inputs = as_arrays(params, "params"), as_arrays(inputs, "inputs")
        if targets is not None:
            targets = as_arrays(targets, "targets")
            example_count((inputs, targets), "inputs and targets")
        leaves = Leaves.of_inputs(inputs) if kind == "inputs" else Leaves.of(params)
        if kind == "inputs" and not any(leaves.floats):
            raise ValueError(
                "only floating-point inputs have a Jacobian, and these have none. Convert "
                "measurements to floats; for tokens, pass their embeddings as the inputs"
            )
        return cls(kind, apply_fn, params, inputs, as_selection(where).mask(leaves), loss, targets)

    def per_example(self) -> jax.Array:
        return _per_example(self)

    def penalty(
        self, strength: Number, probes: int | None, key: Key | None, axis_name: AxisName
    ) -> jax.Array:
        """`strength` times the mean over the examples of all the devices along `axis_name`."""
        probes = probe_count(probes, key)
        mean = _mean(self, probes, stream(key, "probes") if probes else None, axis_name)
        return cast_like(strength, mean) * mean

    def engine(self) -> tuple[Jacobian, Curvature | None]:
        kind, apply_fn, params, inputs, selected, loss, targets = self

        def losses(params: PyTree, batch: PyTree) -> jax.Array:
            rows = example_count(batch, "inputs")
            return example_losses(loss, apply_fn(params, batch[0]), batch[1], rows)

        if kind == "loss gradient":
            return Jacobian(losses, params, (inputs, targets), selected), None
        jacobian = Jacobian(apply_fn, params, inputs, selected, of_inputs=kind == "inputs")
        if kind != "gauss-newton":
            return jacobian, None
        outputs = with_quick_convolutions(lambda _: Packed.of(apply_fn(params, inputs)))(())
        return jacobian, LossSurface(loss, outputs.unpack(), targets, jacobian.batch).curvature


def probe_count(probes: int | None, key: Key | None) -> int | None:
    if probes is not None and key is None:
        raise ValueError("probes are random: pass key= as well")
    return None if probes is None else count("probes", probes)


@compiled
def _per_example(quantity: Quantity) -> jax.Array:
    def measure(quantity: Quantity) -> jax.Array:
        jacobian, curvature = quantity.engine()
        return jacobian.traces(curvature)

    return with_rows_inferred(measure, quantity, quantity.inputs, has_rows=True)


@compiled
def _mean(
    quantity: Quantity, probes: int | None, source: Stream | None, axis_name: AxisName
) -> jax.Array:
    def measure(arguments: tuple[Quantity, Stream, jax.Array]) -> jax.Array:
        quantity, source, device = arguments
        jacobian, curvature = quantity.engine()
        signs = Probes(probes, source, device * jacobian.batch) if probes else None
        return jacobian.mean_trace(curvature, signs)

    if axis_name in (None, ()):
        return with_rows_inferred(measure, (quantity, source, 0), quantity.inputs, has_rows=False)
    device = jax.lax.axis_index(axis_name)
    quantity = quantity._replace(
        params=with_mean_gradient(quantity.params, axis_name),
        inputs=jax.tree.map(lambda x: vary_like(x, device) if is_array(x) else x, quantity.inputs),
    )
    mean = with_rows_inferred(measure, (quantity, source, device), quantity.inputs, has_rows=False)
    return jax.lax.pmean(vary_like(mean, device), axis_name)
