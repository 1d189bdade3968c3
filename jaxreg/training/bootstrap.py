"""Bagging: the members of an ensemble, trained side by side on bootstrap samples."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.arguments import count
from jaxreg._core.chunks import lanes_for, map_in_chunks
from jaxreg._core.compiled import Packed, compiled
from jaxreg._core.data import as_pair, example_count
from jaxreg._core.display import show
from jaxreg._core.keys import as_key, integers, named, numbered, splittable, stream
from jaxreg._core.types import Key, LossFn, PyTree
from jaxreg.training.divergence import announce
from jaxreg.training.fitting import as_params, fit_checked, rows_per_step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Ensemble:
    """The outcome of `bagging`. Axis 0 of every array runs over the members.

    Attributes:
        params: The members' parameters, stacked.
        counts: How often each row is in each member's sample.
        losses: Each member's loss at each step.
        diverged: Whether a member's loss or final parameters were NaN or infinite.
    """

    params: PyTree
    counts: jax.Array
    losses: jax.Array
    diverged: jax.Array

    def __repr__(self) -> str:
        members, rows = self.counts.shape[-2:]
        loss, diverged = self.losses[..., -1].mean(-1), self.diverged.sum(-1)
        return f"Ensemble({members=}, {rows=}, loss={show(loss)}, diverged={show(diverged)})"


def bagging(
    loss_fn: LossFn,
    init: Any,
    optimizer: optax.GradientTransformation,
    data: tuple[PyTree, PyTree],
    *,
    key: Key,
    members: int,
    steps: int,
    batch_size: int | None = None,
    chunk_size: int | None = None,
) -> Ensemble:
    """Train `members` models under `vmap`, each on n rows drawn with replacement from the n given.

    Args:
        loss_fn: As in `fit`. Each member gets its own keys.
        init: A function from a key to initial parameters, or parameters that all start from.
        optimizer: As in `fit`.
        data: `(inputs, targets)`. The members share one copy.
        key: Decides the samples, the initial parameters and the training.
        members: The size of the ensemble.
        steps: The number of updates of each member.
        batch_size: Rows per step. By default, the whole sample.
        chunk_size: The most members to train at once. By default, what keeps memory small.

    >>> def loss(w, batch, key):
    ...     return jnp.mean((w * batch[0] - batch[1]) ** 2)
    >>> data = [1.0, 2.0, 3.0], [3.0, 6.0, 9.0]
    >>> ensemble = jaxreg.bagging(loss, 0.0, optax.sgd(0.1), data, key=0, members=2, steps=100)
    >>> print(f"{ensemble.params.mean():.3f}", ensemble.counts.sum(axis=1))
    3.000 [3 3]
    """
    data, examples = as_pair(data, "data")
    # An Equinox model is callable too, but it is not a leaf.
    is_function = callable(init) and jax.tree_util.all_leaves([init])
    return _train(
        loss_fn,
        init if is_function else as_params(init),
        is_function,
        optimizer,
        data,
        as_key(key),
        count("members", members),
        {"steps": count("steps", steps), "batch_size": rows_per_step(batch_size, examples)},
        None if chunk_size is None else count("chunk_size", chunk_size),
    )


@compiled
def _train(
    loss_fn: LossFn,
    init: Any,
    is_function: bool,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    key: jax.Array,
    members: int,
    sizes: dict[str, int],
    limit: int | None,
) -> Ensemble:
    examples = example_count(data, "data")
    source, numbers = stream(key, "members"), jnp.arange(members, dtype=jnp.int32)

    def start(member: jax.Array) -> Packed:
        return Packed.of(as_params(init(splittable(numbered(named(source, "init"), member)))))

    def train(item: tuple[jax.Array, Packed | None], steps: int = sizes["steps"]) -> Packed:
        member, params = item[0], item[1].unpack() if item[1] else init
        rows = integers(numbered(source, member), (examples,), examples)
        # The samples are independent already, so the members may share one shuffle.
        options: dict[str, Any] = sizes | {"steps": steps, "resample": rows, "member": member}
        result = fit_checked(loss_fn, params, optimizer, data, key, **options)
        counts = jnp.zeros(examples, jnp.int32).at[rows].add(1)
        return Packed.of(Ensemble(result.params, counts, result.history["loss"], result.diverged))

    # Under vmap, JAX's default generator takes XLA's CPU back end twice as long to compile.
    items = numbers, jax.lax.map(start, numbers) if is_function else None
    limit = limit or lanes_for(lambda: train(jax.tree.map(lambda x: x[0], items), 1))
    ensemble = map_in_chunks(jax.vmap(train), items, limit).unpack()
    return dataclasses.replace(ensemble, diverged=announce(ensemble.diverged))
