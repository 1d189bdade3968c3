"""Keeping `optax.inject_hyperparams` from taking a model for a schedule, or tracing a count."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

_STATIC = {"apply_fn", "axis_name", "decay_where", "loss", "probes", "where"}


@dataclasses.dataclass(frozen=True)
class _Held:
    """Neither callable nor a number, so that it is passed on as it is."""

    value: Any


class _Signature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.arguments.update(
            {key: _Held(x) for key, x in bound.arguments.items() if key in _STATIC}
        )
        return bound


def injectable[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """`inject_hyperparams` sorts what the signature binds, and passes it all by name."""

    @functools.wraps(factory)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return factory(
            *args, **{k: x.value if isinstance(x, _Held) else x for k, x in kwargs.items()}
        )

    wrapper.__signature__ = _Signature.from_callable(factory)  # type: ignore[attr-defined]
    return cast(Factory, wrapper)
