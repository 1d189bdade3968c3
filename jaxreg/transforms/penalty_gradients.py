"""Links that add the gradient of a penalty to the updates."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxreg._core.arguments import nonnegative
from jaxreg._core.dtypes import cast_like
from jaxreg._core.leaves import Leaves, pick
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.types import ApplyFn, Number, PyTree
from jaxreg.jacobian import jacobian_penalty
from jaxreg.penalties.penalty import Penalty, require_penalty
from jaxreg.transforms.requirements import required_params


def add_penalty(penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    """Add the penalty's gradient, as if the penalty were part of the loss.

    Gradient steps never land exactly on zero: for sparsity use `prox_adam` or `prox_sgd`.

    >>> link, w = jaxreg.add_penalty(jaxreg.l2(0.5)), jnp.array([2.0, -4.0])
    >>> print(link.update(jnp.zeros(2), link.init(w), w)[0])
    [ 1. -2.]
    """
    require_penalty(penalty)

    def init(params: PyTree) -> optax.EmptyState:
        penalty.terms_by_leaf(Leaves.of(params))  # A bad selection fails now.
        return optax.EmptyState()

    def update(updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> tuple[PyTree, Any]:
        leaves = required_params("add_penalty", params)
        return _add_gradient(updates, leaves, penalty.value), state

    return optax.GradientTransformationExtraArgs(init, update)


def add_jacobian_penalty(
    apply_fn: ApplyFn, variance: Number, *, where: Where = None
) -> optax.GradientTransformationExtraArgs:
    """Add the gradient of `jacobian_penalty` on the batch's inputs.

    Call `update(updates, state, params, inputs=batch_inputs)`, as `jaxreg.fit` does. `where`
    picks the W of ‖∇_W ŷ‖²; the penalty's gradient reaches every parameter that it depends on.

    >>> link, w = jaxreg.add_jacobian_penalty(lambda w, x: w**2 * x, 0.5), jnp.array(3.0)
    >>> print(link.update(jnp.array(0.0), link.init(w), w, inputs=jnp.ones(1))[0])
    12.0
    """
    if not callable(apply_fn):
        raise ValueError(
            f"apply_fn must be a function apply_fn(params, inputs), got {apply_fn!r}; "
            "with optax.inject_hyperparams, pass static_args='apply_fn'"
        )
    variance, selection = nonnegative("variance", variance), as_selection(where)

    def init(params: PyTree) -> optax.EmptyState:
        _refuse_masked(params)
        selection.mask(Leaves.of(params))  # A bad selection fails now.
        return optax.EmptyState()

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        inputs: PyTree = None,
        frozen: PyTree = None,
        **_: Any,
    ) -> tuple[PyTree, Any]:
        leaves = required_params("add_jacobian_penalty", params)
        _refuse_masked(params)
        if inputs is None:
            raise ValueError(
                "add_jacobian_penalty needs the batch: call update(updates, state, params, "
                "inputs=batch_inputs). If the training loop forwards no extra arguments, add "
                "jaxreg.jacobian_penalty to the loss instead"
            )
        if frozen is not None:
            missing = tuple(value is None for value in leaves.values)
            rest = pick(leaves.aligned(frozen, "frozen"), missing)
            leaves = Leaves.of(leaves.replace(missing, rest))

        def penalty(params: PyTree) -> jax.Array:
            return jacobian_penalty(apply_fn, params, inputs, variance, where=selection)

        return _add_gradient(updates, leaves, penalty), state

    return optax.GradientTransformationExtraArgs(init, update)


def _add_gradient(
    updates: PyTree, leaves: Leaves, penalty: Callable[[PyTree], jax.Array]
) -> PyTree:
    before = pick(leaves.aligned(updates, "updates"), leaves.trainable)
    after = [
        None if update is None else update + cast_like(gradient, update)
        for update, gradient in zip(before, leaves.gradient(penalty)[1], strict=True)
    ]
    return Leaves.of(updates).replace(leaves.trainable, after)


def _refuse_masked(params: PyTree) -> None:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "add_jacobian_penalty runs the whole model, but optax.masked and optax.partition "
            "hide part of it. Put the link before them and pick leaves with where="
        )
