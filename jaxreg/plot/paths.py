"""Coefficients along a regularization path."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxreg.linear import CrossValidation, Fit, LeaveOneOut
from jaxreg.plot.style import MARK, axes, scale_x

_NAMED = 10  # As many as matplotlib has colours.


def coefficient_path(
    path: Fit | CrossValidation | LeaveOneOut,
    *,
    names: Iterable[Any] | None = None,
    target: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against the strength. The ten that grow largest have colours and names.

    A validated path has its best strength marked. With several targets, `target` picks one.
    """
    fits = path if isinstance(path, Fit) else path.path
    if np.ndim(fits.strength) != 1:
        raise ValueError("coefficient_path needs one path: fit with a vector of strengths")
    if fits.has_targets and target is None:
        raise ValueError(f"the path has {fits.coef.shape[-1]} targets; pick one with target=")
    order = np.argsort(fits.strength)
    strength = np.asarray(fits.strength)[order]
    coef = np.asarray(fits.coef[..., target] if fits.has_targets else fits.coef, float)[order]
    names = fits.names if names is None else names
    labels = [f"feature {i}" for i in range(coef.shape[1])] if names is None else list(names)
    if len(labels) != coef.shape[1]:
        raise ValueError(f"names has {len(labels)} entries for {coef.shape[1]} features")

    ax, sizes = axes(ax), np.nanmax(np.abs(coef), 0)
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    ax.plot(strength, coef[:, ranked[_NAMED:]], color="0.75", linewidth=0.7)
    for feature in ranked[:_NAMED]:
        ax.plot(strength, coef[:, feature], label=str(labels[feature]))
    if not isinstance(path, Fit):
        ax.axvline(path.best().strength, linestyle="--", label="least error", **MARK)
    scale_x(ax, strength)
    ax.set(xlabel="strength", ylabel="coefficient")
    if len(ranked):
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return ax
