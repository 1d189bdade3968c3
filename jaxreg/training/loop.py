"""The compiled training loops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxreg._backend.convolutions import with_quick_convolutions
from jaxreg._backend.loops import full_or_short
from jaxreg._core.compiled import Packed
from jaxreg._core.dtypes import cast_like
from jaxreg._core.leaves import Leaves, pick, put
from jaxreg._core.types import LossFn, PyTree
from jaxreg.training.batches import Batches, Position
from jaxreg.training.divergence import any_of
from jaxreg.training.extras import Extras, unpack_loss
from jaxreg.training.results import FitResult, FitState
from jaxreg.training.stopping import EarlyStopping, choose

type History = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Trainer:
    loss_fn: LossFn
    optimizer: optax.GradientTransformationExtraArgs
    batches: Batches
    key: jax.Array

    def run(
        self, state: FitState, steps: int, most: jax.Array | None = None
    ) -> tuple[FitState, History]:
        """Take `steps` steps, or only the first `most` of them.

        The rows of many batches are chosen together, so that a step has no shuffling to do.
        """
        at_once = self.batches.steps_at_once(steps)

        def step(carry: Packed, item: tuple[jax.Array, Any]) -> tuple[Packed, History]:
            arguments = carry, item[1], state.step + item[0]
            if most is None:
                return self._step(*arguments)
            return _unless(item[0] >= most, self._step, *arguments)

        def stretch(carry: tuple[Packed, Position], indices: jax.Array) -> tuple[Any, History]:
            rows = self.batches.rows(carry[1], at_once)
            trained, history = jax.lax.scan(step, carry[0], (indices, rows))
            taken = at_once if most is None else jnp.sum(indices < most, dtype="int32")
            return (trained, self.batches.after(carry[1], taken)), history

        start = Packed.of((state.params, state.optimizer_state)), state.position
        indices = jnp.arange(steps, dtype="int32")
        if at_once == steps:
            (trained, position), history = stretch(start, indices)
        else:
            (trained, position), history = jax.lax.scan(
                stretch, start, indices.reshape(-1, at_once)
            )
        params, optimizer_state = trained.unpack()
        last = state.step + (steps if most is None else most)
        state = FitState(params, optimizer_state, last, position, state.diverged, state.stopping)
        return state, jax.tree.map(jnp.ravel, history)

    def _step(self, carry: Packed, rows: Any, step: jax.Array) -> tuple[Packed, History]:
        params, optimizer_state = carry.unpack()
        batch, shares = self.batches.take(rows)
        key = jax.random.fold_in(self.key, step)
        leaves = Leaves.of(params)

        def loss_of(weights: list[jax.Array]) -> tuple[jax.Array, Extras]:
            result = self.loss_fn(leaves.replace(leaves.trainable, weights), batch, key)
            return unpack_loss(result, leaves, shares)

        function = jax.value_and_grad(with_quick_convolutions(loss_of), has_aux=True)
        (loss, extras), gradients = function(leaves.pick(leaves.trainable))
        params, optimizer_state = self._update(leaves, gradients, optimizer_state, loss, batch)
        carry = Packed.of((extras.applied_to(params), optimizer_state))
        return carry, {"loss": cast_like(loss, 0.0), **extras.metrics}

    def _update(
        self,
        leaves: Leaves,
        gradients: list[jax.Array],
        optimizer_state: PyTree,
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
            optimizer_state,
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
    return _result(*trainer.run(state, steps))


def train_and_validate(
    trainer: Trainer,
    state: FitState,
    steps: int,
    evaluate: Callable[[PyTree], History],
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

    def run_block(carry: tuple[Packed, Packed], indices: jax.Array) -> tuple[Any, Any]:
        def run(length: int, most: jax.Array | None) -> tuple[Packed, History]:
            state, losses = trainer.run(carry[0].unpack(), length, most)
            return Packed.of(state), losses

        if short := steps % eval_every:
            running, losses = full_or_short(run, eval_every, short, indices[-1] >= steps)
        else:
            running, losses = run(eval_every, None)
        now, kept = running.unpack(), carry[1].unpack()
        metrics = evaluate(now.params)
        now = now._replace(
            stopping=stopper.update(kept.stopping, metrics["metric"], now.params, step=now.step)
        )
        kept = choose(kept.stopping.should_stop, kept, now) if may_stop else now
        return (running, Packed.of(kept)), (losses, metrics)

    def block(carry: tuple[Packed, Packed], indices: jax.Array) -> tuple[Any, Any]:
        if not may_stop:
            return run_block(carry, indices)
        done = _in_every_lane(carry[1].unpack().stopping.should_stop)
        return _unless(done, run_block, carry, indices)

    indices = jnp.arange(-(-steps // eval_every) * eval_every).reshape(-1, eval_every)
    (_, kept), (losses, metrics) = jax.lax.scan(block, (_running(first), Packed.of(first)), indices)
    last: FitState = kept.unpack()
    taken = last.step - state.step
    evaluated_at = jnp.minimum(indices[:, -1] + 1, taken)
    history = {
        **jax.tree.map(lambda x: x.ravel()[jnp.minimum(jnp.arange(steps), taken - 1)], losses),
        **jax.tree.map(lambda x: x[(evaluated_at - 1) // eval_every], metrics),
        "step": state.step + evaluated_at,
    }
    return _result(last, history)


def _unless(skips: jax.Array, work: Callable[..., Any], carry: Any, *args: Any) -> tuple[Any, Any]:
    """`work(carry, *args)`, or the carry as it is and a record of zeros."""
    work = jax.jit(work)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, carry, *args)[1])
    return jax.lax.cond(skips, lambda carry, *_: (carry, blank), work, carry, *args)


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
