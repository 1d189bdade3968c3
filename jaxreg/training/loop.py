"""The compiled training loops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.compiled import Packed
from jaxreg._core.convolutions import with_quick_convolutions
from jaxreg._core.dtypes import cast_like, widen
from jaxreg._core.leaves import Leaves, pick, put
from jaxreg._core.types import LossFn, PyTree
from jaxreg.training.batches import Batches
from jaxreg.training.divergence import any_of
from jaxreg.training.results import FitResult, FitState
from jaxreg.training.stopping import EarlyStopping, choose


@dataclasses.dataclass(frozen=True)
class Trainer:
    loss_fn: LossFn
    optimizer: optax.GradientTransformationExtraArgs
    batches: Batches
    key: jax.Array

    def step(self, carry: Packed) -> tuple[Packed, jax.Array]:
        state: FitState = carry.unpack()
        batch, position = self.batches.take(state.position)
        key = jax.random.fold_in(self.key, state.step)
        leaves = Leaves.of(state.params)

        def loss_of(weights: list[jax.Array]) -> jax.Array:
            return self._loss(leaves.replace(leaves.trainable, weights), batch, key)

        function = jax.value_and_grad(with_quick_convolutions(loss_of))
        loss, gradients = function(leaves.pick(leaves.trainable))
        params, optimizer_state = self._update(leaves, gradients, state, loss, batch)
        state = FitState(params, optimizer_state, state.step + 1, position, state.diverged, None)
        return Packed.of(state), cast_like(loss, 0.0)

    def _loss(self, params: PyTree, batch: PyTree, key: jax.Array) -> jax.Array:
        loss = self.loss_fn(params, batch, key)
        if isinstance(loss, tuple) or jnp.shape(loss) != ():
            shape = jax.tree.map(jnp.shape, loss)
            raise ValueError(f"loss_fn must return one scalar, the mean loss; got shape {shape}")
        return widen(loss)

    def _update(
        self,
        leaves: Leaves,
        gradients: list[jax.Array],
        state: FitState,
        loss: jax.Array,
        batch: PyTree,
    ) -> tuple[PyTree, PyTree]:
        # Optax takes only floats. It sees running statistics too, since a link that runs the
        # model needs them, but their updates are dropped. The other leaves go in `frozen`.
        floats, trainable = leaves.floats, leaves.trainable
        visible = leaves.pick(floats)
        padded = put([jnp.zeros_like(w) for w in visible], pick(trainable, floats), gradients)
        updates, optimizer_state = self.optimizer.update(
            leaves.only(floats, padded),
            state.optimizer_state,
            leaves.only(floats, visible),
            inputs=batch[0],
            targets=batch[1],
            value=loss,
            frozen=leaves.replace(floats, [None] * len(visible)),
        )
        moves = pick(leaves.aligned(updates, "the optimizer's updates"), trainable)
        trained: Any = optax.apply_updates(leaves.pick(trainable), moves)
        return leaves.replace(trainable, trained), optimizer_state


def train(trainer: Trainer, state: FitState, steps: int) -> FitResult:
    carry, losses = jax.lax.scan(
        lambda carry, _: trainer.step(carry), _running(state), length=steps
    )
    return _result(carry.unpack()._replace(stopping=state.stopping), {"loss": losses})


def train_and_validate(
    trainer: Trainer,
    state: FitState,
    steps: int,
    evaluate: Callable[[PyTree], jax.Array],
    eval_every: int,
    stopper: EarlyStopping,
    *,
    may_stop: bool,
) -> FitResult:
    """Blocks of `eval_every` steps, each followed by an evaluation.

    Stopping does not freeze the running state; it only ends the copying to `kept`. Under `vmap`
    a frozen state would give each lane its own step count, and so its own batches and noise.
    """
    stopping = state.stopping or stopper.init(state.params)
    first = state._replace(stopping=stopping._replace(should_stop=jnp.array(False)))
    nothing = cast_like(0, 0.0)

    def step(carry: Packed, index: jax.Array) -> tuple[Packed, jax.Array]:
        if steps % eval_every == 0:
            return trainer.step(carry)
        return jax.lax.cond(index < steps, trainer.step, lambda carry: (carry, nothing), carry)

    def run_block(carry: tuple[Packed, Packed], indices: jax.Array) -> tuple[Any, Any]:
        running, losses = jax.lax.scan(step, carry[0], indices)
        now, kept = running.unpack(), carry[1].unpack()
        metric = evaluate(now.params)
        now = now._replace(
            stopping=stopper.update(kept.stopping, metric, now.params, step=now.step)
        )
        kept = choose(kept.stopping.should_stop, kept, now) if may_stop else now
        return (running, Packed.of(kept)), (losses, cast_like(metric, 0.0).reshape(()))

    def skip_block(carry: tuple[Packed, Packed], indices: jax.Array) -> tuple[Any, Any]:
        return carry, (jnp.full(eval_every, nothing), nothing)

    def block(carry: tuple[Packed, Packed], indices: jax.Array) -> tuple[Any, Any]:
        if not may_stop:
            return run_block(carry, indices)
        done = _in_every_lane(carry[1].unpack().stopping.should_stop)
        return jax.lax.cond(done, skip_block, run_block, carry, indices)

    indices = jnp.arange(-(-steps // eval_every) * eval_every).reshape(-1, eval_every)
    (_, kept), (losses, metrics) = jax.lax.scan(block, (_running(first), Packed.of(first)), indices)
    last: FitState = kept.unpack()
    taken = last.step - state.step
    evaluated_at = jnp.minimum(indices[:, -1] + 1, taken)
    history = {
        "loss": losses.ravel()[jnp.minimum(jnp.arange(steps), taken - 1)],
        "metric": metrics[(evaluated_at - 1) // eval_every],
        "step": state.step + evaluated_at,
    }
    return _result(last, history)


def _running(state: FitState) -> Packed:
    """The part of the state that a step changes."""
    return Packed.of(state._replace(stopping=None))


def _result(state: FitState, history: dict[str, jax.Array]) -> FitResult:
    leaves = Leaves.of(state.params)
    broken = any_of(lambda x: ~jnp.isfinite(x), (history["loss"], leaves.pick(leaves.trainable)))
    return FitResult(state._replace(diverged=state.diverged | broken), history)


@jax.custom_batching.custom_vmap
def _in_every_lane(flag: jax.Array) -> jax.Array:
    """One answer for all lanes of any enclosing `vmap`, so that a `cond` on it really skips."""
    return flag


@_in_every_lane.def_vmap
def _reduce_lanes(lanes: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_every_lane(flags.all()), False
