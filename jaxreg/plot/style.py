"""What the figures share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

MARK: dict[str, Any] = {"color": "0.25", "linewidth": 1, "zorder": 1}


def axes(ax: Axes | None) -> Axes:
    ax = plt.subplots(figsize=(6, 3.8), layout="constrained")[1] if ax is None else ax
    ax.grid(alpha=0.25)
    return ax


def is_logarithmic(values: Any) -> bool:
    """Whether numbers that are at least 0 spread over orders of magnitude."""
    values = np.asarray(values, float)
    positive = values[(values > 0) & np.isfinite(values)]
    return bool(positive.size and not np.any(values < 0) and positive.max() > 20 * positive.min())


def scale_x(ax: Axes, values: np.ndarray) -> None:
    """Logarithmic where that suits the values, with a place for 0 if they hold it."""
    steps = np.diff(np.unique(values)) if values.dtype.kind in "fiu" else np.zeros(1)
    if np.allclose(steps, steps[:1], rtol=1e-3, atol=0) or not is_logarithmic(values):
        return
    if np.all(values > 0):
        ax.set_xscale("log")
    else:
        least = 10 ** np.floor(np.log10(values[values > 0].min()) + 1e-6)
        ax.set_xscale("symlog", linthresh=least, linscale=0.6)
        ax.set_xlim(-0.3 * least, 1.4 * values[np.isfinite(values)].max())


def band(ax: Axes, x: Any, middle: Any, spread: Any, **line: Any) -> None:
    order = np.argsort(x, kind="stable") if x.dtype.kind != "U" else np.arange(len(x))
    x, middle = x[order], middle[order]
    [drawn] = ax.plot(x, middle, marker="o" if len(x) <= 25 else None, markersize=4, **line)
    if spread is not None:
        low, high = middle - spread[order], middle + spread[order]
        ax.fill_between(x, low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)
