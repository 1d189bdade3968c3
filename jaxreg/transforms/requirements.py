"""What a link needs from the training loop, and from its penalty."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core.leaves import Leaves
from jaxreg._core.types import PyTree
from jaxreg.penalties.binding import Binding
from jaxreg.penalties.penalty import Penalty, bind, is_scheduled


class ScheduleState(NamedTuple):
    """Steps taken. A link whose penalty has no schedule has no state."""

    count: jax.Array  # type: ignore[assignment]


def required_params(link: str, params: PyTree) -> Leaves:
    if params is None:
        raise ValueError(f"{link} needs the parameters: call update(updates, state, params)")
    return Leaves.of(params)


def bound_for_prox(penalty: Penalty, leaves: Leaves) -> Binding:
    binding = bind(penalty, leaves)
    binding.require_prox(leaves)
    return binding


def schedule_state(penalty: Penalty) -> Any:
    return ScheduleState(jnp.zeros((), jnp.int32)) if is_scheduled(penalty) else optax.EmptyState()


def now(penalty: Penalty, state: Any) -> tuple[Penalty, Any]:
    """The penalty for this step, and the state after it."""
    if not is_scheduled(penalty):
        return penalty, state
    return penalty.at(state.count), ScheduleState(jnp.asarray(optax.safe_increment(state.count)))
