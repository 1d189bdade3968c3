"""What `fit` and `sweep` return."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg._core.arguments import sign_of_mode
from jaxreg._core.display import is_traced, show, summarize, table
from jaxreg._core.dtypes import is_array
from jaxreg._core.leaves import Leaves
from jaxreg._core.types import Mode, PyTree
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
    evaluation. After an early stop the last entry of each repeats.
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
        last_loss = self.history["loss"][..., -1]
        fields = {"steps": self.steps, "loss": last_loss, "diverged": self.diverged}
        if self.state.stopping is not None:
            fields |= {"best_metric": self.best_metric, "best_step": self.best_step}
        return fields

    def __repr__(self) -> str:
        return f"FitResult({', '.join(f'{name}={show(x)}' for name, x in self.summary().items())})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Configuration:
    """One row of a sweep."""

    hyperparams: PyTree
    outputs: PyTree
    index: int

    def __repr__(self) -> str:
        hyperparams, outputs = summarize(self.hyperparams), summarize(_printable(self.outputs))
        return f"Configuration {self.index}: {hyperparams} -> {outputs}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult:
    """The outcome of `sweep`. Axis 0 of every array runs over the configurations."""

    hyperparams: PyTree
    outputs: PyTree
    diverged: jax.Array

    def best(self, name: str = "", mode: Mode = "min") -> Configuration:
        """The configuration with the best output `name`, never a diverged one.

        `name` is a key or a `/`-joined path into the outputs; leave it out if `run`
        returns a bare scalar. Ties go to the first.
        """
        scores = sign_of_mode(mode) * np.asarray(self._column(name), np.float64)
        usable = np.flatnonzero(~np.asarray(self.diverged) & np.isfinite(scores))
        if not usable.size:
            raise ValueError(f"there is no best: all {len(scores)} configurations diverged")
        index = int(usable[np.argmin(scores[usable])])
        row = jax.tree.map(
            lambda x: x[index] if is_array(x) else x, (self.hyperparams, self.outputs)
        )
        return Configuration(row[0], row[1], index)

    def _column(self, name: str) -> Any:
        columns = _columns(self.outputs)
        if name not in columns:
            raise ValueError(
                f"{name!r} is not an output with one number per configuration; "
                f"those are {list(columns)}"
            )
        return columns[name]

    def __repr__(self) -> str:
        if is_traced(self):
            return "SweepResult(<traced>)"
        columns = [*_columns(self.hyperparams).items(), *_columns(self.outputs).items()]
        if np.any(self.diverged):
            columns.append(("", np.where(self.diverged, "diverged", "")))
        return table(columns)


def _printable(outputs: PyTree) -> PyTree:
    """Outputs with the summary of each `FitResult` in its place."""
    return jax.tree.map(
        lambda node: node.summary() if isinstance(node, FitResult) else node,
        outputs,
        is_leaf=lambda node: isinstance(node, FitResult),
    )


def _columns(tree: PyTree) -> dict[str, Any]:
    leaves = Leaves.of(_printable(tree))
    return {
        place.path: value.ravel()
        for place, value in zip(leaves.places, leaves.values, strict=True)
        if is_array(value) and value.size == len(value)
    }
