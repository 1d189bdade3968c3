"""What a check measured, beside what theory predicts."""

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxreg.checks import Report
from jaxreg.plot.style import MARK, axes, is_logarithmic, scale_x

_VERDICTS = {"holds": ("o", "C2"), "fails": ("X", "C3"), "inconclusive": ("s", "C7")}


def check(report: Report, *, relative: bool = False, ax: Axes | None = None) -> Axes:
    """The measurements, their 95% intervals and the prediction, over the variance or the like.

    `relative=True` divides by the prediction, which shows differences of a few percent.
    """
    if np.ndim(report.holds) != 1:
        raise ValueError(
            "this needs a report with one axis: give the check a vector of variances or rates, "
            f"or index the report; got shape {np.shape(report.holds)}"
        )
    report = jax.device_get(report)
    varying = [(name, x) for name, x in report.settings().items() if len(set(x)) > 1]
    name, x = varying[0] if varying else ("row", np.arange(len(report)))
    order = np.arange(len(x)) if x.dtype.kind == "U" else np.argsort(x)
    order = order[report.predicted[order] != 0] if relative else order
    report, x, ax = report[order], x[order], axes(ax)
    unit = report.predicted if relative else 1
    measured, predicted, low, high = (
        each / unit for each in (report.measured, report.predicted, report.low, report.high)
    )
    ax.plot(x, predicted, label="predicted", **MARK)
    if relative:
        tolerance = float(report.tolerance[0])
        ax.axhspan(1 - tolerance, 1 + tolerance, color="0.9", zorder=0, label="tolerance")
    for verdict, (marker, colour) in _VERDICTS.items():
        if (rows := report.verdict == verdict).any():
            ax.vlines(x[rows], low[rows], high[rows], colour)
            ax.plot(x[rows], measured[rows], marker, color=colour, label=f"measured: {verdict}")
    scale_x(ax, x)
    drawn = np.append(measured, predicted)
    ax.set_yscale("log" if is_logarithmic(drawn) and drawn.all() else "linear")
    ax.set(xlabel=name, ylabel="measured / predicted" if relative else None)
    ax.set_title(report.claim, fontsize="medium")
    ax.legend(fontsize="small")
    return ax
