"""A loss on a batch, as a function of the model's outputs laid out as one matrix."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxreg._core.data import join_rows, split_rows
from jaxreg._core.dtypes import cast_like, is_float, widen
from jaxreg._core.types import PyTree
from jaxreg.checks.monte_carlo import root_mean_square
from jaxreg.jacobian.engine import Jacobian

Loss: TypeAlias = Callable[[PyTree, PyTree], jax.Array]


class SquaredError:
    """Σ_outputs (ŷ - y)², in closed form, so that a large loss costs no precision."""

    def __init__(self, outputs: PyTree, targets: PyTree, rows: int) -> None:
        predicted, given = jax.tree.leaves(outputs), jax.tree.leaves(targets)
        if [_squeezed(x) for x in predicted] != [_squeezed(x) for x in given]:
            raise ValueError(
                "the squared error needs targets shaped like the outputs, but outputs have "
                f"shapes {[x.shape for x in predicted]} and targets {[x.shape for x in given]}; "
                "for class labels pass loss="
            )
        self.base = join_rows(predicted, rows)
        self.slope = 2 * (self.base - cast_like(join_rows(given, rows), self.base))
        # For each example, the smallest change of its loss that `change` can show.
        self.resolution = jnp.zeros(rows, self.base.dtype)
        self.base_error = cast_like(0, self.base)

    def change(self, outputs: jax.Array) -> jax.Array:
        """Each example's loss at `outputs`, less its loss at the base outputs."""
        shift = outputs - self.base
        return jnp.sum((self.slope + shift) * shift, axis=1)

    def curvature(self, direction: jax.Array) -> jax.Array:
        """Each example's Hessian times its row of `direction`."""
        return 2 * direction

    def gauss_newton_trace(self, jacobian: Jacobian) -> jax.Array:
        """Each example's tr(Jᵀ ∇²ℓ J)."""
        return 2 * jacobian.squared_norms()


class GivenLoss:
    """The same quantities for `loss(outputs, targets)`, by automatic differentiation."""

    def __init__(self, loss: Loss, outputs: PyTree, targets: PyTree, rows: int) -> None:
        predicted, structure = jax.tree.flatten(outputs)
        targets = _laid_out_for(outputs, targets)

        def losses(matrix: jax.Array) -> jax.Array:
            values = jnp.asarray(
                loss(jax.tree.unflatten(structure, split_rows(matrix, predicted)), targets)
            )
            if values.shape[:1] != (rows,):
                raise ValueError(
                    f"loss must return a value for each of the {rows} examples, as Optax's "
                    f"losses do, and not their mean; got shape {values.shape}"
                )
            return cast_like(widen(values).reshape(rows, -1).sum(axis=1), matrix)

        self.base = join_rows(predicted, rows)
        self._losses, self._base_losses = losses, losses(self.base)
        self.slope, self._hessian = jax.vjp(jax.grad(lambda y: losses(y).sum()), self.base)
        # A small loss may be the difference of large outputs, as the cross-entropy is.
        magnitude = jnp.abs(self._base_losses) + jnp.abs(self.base).max(axis=1)
        self.resolution = jnp.finfo(self.base.dtype).eps * magnitude
        self.base_error = _error_of_mean(self.resolution, self._base_losses + self.base.sum(axis=1))

    def change(self, outputs: jax.Array) -> jax.Array:
        return self._losses(outputs) - self._base_losses

    def curvature(self, direction: jax.Array) -> jax.Array:
        return self._hessian(direction)[0]

    def gauss_newton_trace(self, jacobian: Jacobian) -> jax.Array:
        def direction(k: jax.Array) -> tuple[jax.Array, jax.Array]:
            unit = jacobian.unit(k)
            return unit, self.curvature(jnp.broadcast_to(unit, self.base.shape))

        return jacobian.contract(direction, jacobian.width)


def objective(
    loss: Loss | None, outputs: PyTree, targets: PyTree, rows: int
) -> SquaredError | GivenLoss:
    if not all(map(is_float, jax.tree.leaves(outputs))):
        raise ValueError("apply_fn must return only floating-point outputs")
    outputs = jax.tree.map(widen, outputs)
    if loss is None:
        return SquaredError(outputs, targets, rows)
    return GivenLoss(loss, outputs, targets, rows)


def _error_of_mean(spacings: jax.Array, fingerprints: jax.Array) -> jax.Array:
    """The standard error of a mean of rounded numbers. Repeated rows round alike."""
    ordered = jnp.sort(fingerprints)
    first, last = (jnp.searchsorted(ordered, fingerprints, side) for side in ("left", "right"))
    copies = cast_like(last - first, spacings)
    return root_mean_square(spacings * jnp.sqrt(copies)) / (12 * len(spacings)) ** 0.5


def _squeezed(array: Any) -> list[int]:
    return [size for size in array.shape if size != 1]


def _laid_out_for(outputs: PyTree, targets: PyTree) -> PyTree:
    """Targets that differ from the outputs, or from labels for them, only by axes of length 1."""
    if not isinstance(outputs, jax.Array) or not isinstance(targets, jax.Array):
        return targets
    if _squeezed(targets) == _squeezed(outputs):
        return targets.reshape(outputs.shape)
    if targets.shape == (*outputs.shape[:-1], 1):
        return targets[..., 0]
    return targets
