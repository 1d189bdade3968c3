"""What `fit` returns."""

import dataclasses
from typing import NamedTuple

import jax

from jaxreg._core.display import show
from jaxreg._core.types import PyTree
from jaxreg.training.batches import Position
from jaxreg.training.stopping import EarlyStoppingState


class FitState(NamedTuple):
    """All that training needs to go on: pass it to `fit` in place of `params`."""

    params: PyTree
    optimizer_state: PyTree
    step: jax.Array
    position: Position
    diverged: jax.Array
    stopping: EarlyStoppingState | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class FitResult:
    """The outcome of `fit`. The `best_*` fields need a validation set.

    `history` has `"loss"` for each step and, with validation, `"metric"` and `"step"` for each
    evaluation. Further metrics have their own names, with `"val_"` in front if `metric_fn` gave
    them. After an early stop the last entry of each repeats.
    """

    state: FitState
    history: dict[str, jax.Array]

    @property
    def params(self) -> PyTree:
        """The parameters after the last step."""
        return self.state.params

    @property
    def diverged(self) -> jax.Array:
        """Whether a loss or a final parameter was NaN or infinite."""
        return self.state.diverged

    @property
    def steps(self) -> jax.Array:
        """The number of steps taken, counting those of earlier calls."""
        return self.state.step

    @property
    def best_params(self) -> PyTree:
        return self._stopping.best_params

    @property
    def best_metric(self) -> jax.Array:
        """NaN if no metric was finite."""
        return self._stopping.best_metric

    @property
    def best_step(self) -> jax.Array:
        """The number of steps behind `best_params`; -1 if no metric was finite."""
        return self._stopping.best_step

    @property
    def _stopping(self) -> EarlyStoppingState:
        if self.state.stopping is None:
            raise AttributeError("there is no best without fit(validation=..., metric_fn=...)")
        return self.state.stopping

    def summary(self) -> dict[str, jax.Array]:
        """The numbers that `print` shows."""
        losses = self.history["loss"]
        last = {"loss": losses[..., -1]} if losses.size and losses.dtype != object else {}
        fields = {"steps": self.steps, **last, "diverged": self.diverged}
        if self.state.stopping is not None:
            fields |= {"best_metric": self.best_metric, "best_step": self.best_step}
        return fields

    def __repr__(self) -> str:
        return f"FitResult({', '.join(f'{name}={show(x)}' for name, x in self.summary().items())})"
