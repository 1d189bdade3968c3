"""The result of a check, in numbers and in words."""

import dataclasses
import math
import textwrap

import jax
import numpy as np

from jaxreg._core.display import is_traced, table
from jaxreg.checks.monte_carlo import half_width


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class WeightNoiseReport:
    """What `checks.weight_noise` measured. With neither `holds` nor `fails` it is inconclusive.

    Attributes:
        noise_gap: `E L(w + ε) - L(w)`, by Monte Carlo.
        stderr: Its standard error, `rounding` included.
        penalty: What theory predicts for the gap.
        residual: The part of the gap that comes from the shift of the mean prediction.
        residual_stderr: Its standard error.
        rounding: The estimated floating-point error of the gap.
        holds: The gap's 95% interval lies within `tolerance` of the penalty.
        fails: The interval lies wholly outside that band.
    """

    noise_gap: jax.Array
    stderr: jax.Array
    penalty: jax.Array
    residual: jax.Array
    residual_stderr: jax.Array
    rounding: jax.Array
    holds: jax.Array
    fails: jax.Array
    variance: jax.Array
    tolerance: jax.Array
    samples: int = dataclasses.field(metadata={"static": True})

    @property
    def interval(self) -> tuple[jax.Array, jax.Array]:
        """The 95% interval of `noise_gap`."""
        margin = half_width(self.stderr, self.samples)
        return self.noise_gap - margin, self.noise_gap + margin

    def __repr__(self) -> str:
        if is_traced(self):
            return "WeightNoiseReport(<traced>)"
        report = jax.device_get(self)
        verdict = np.select([report.holds, report.fails], ["holds", "fails"], "inconclusive")
        if verdict.ndim == 0:
            return _describe(report, str(verdict))
        names = ("variance", "noise_gap", "stderr", "penalty", "residual")
        columns = [(name, np.ravel(getattr(report, name))) for name in names]
        return table([*columns, ("verdict", verdict.ravel())])


def _describe(report: WeightNoiseReport, verdict: str) -> str:
    def measured(value: jax.Array, stderr: jax.Array) -> str:
        return f"{value: .4g} ± {half_width(stderr, report.samples):.2g}"

    rows = {
        "measured noise gap, E L(w + ε) - L(w)": measured(report.noise_gap, report.stderr),
        "predicted by the penalty": f"{report.penalty: .4g}",
        "residual, from the shifted mean prediction": measured(
            report.residual, report.residual_stderr
        ),
        "remainder": f"{report.noise_gap - report.penalty - report.residual: .2g}",
    }
    return "\n".join(
        [
            f"Weight noise against the Jacobian penalty: variance {report.variance:.3g}, "
            f"{report.samples} antithetic pairs, 95% intervals",
            *(f"  {label:<44}{value}" for label, value in rows.items()),
            textwrap.fill(f"Verdict: {verdict}. {_reason(report)}", 92),
        ]
    )


def _reason(report: WeightNoiseReport) -> str:
    gap, penalty, residual = float(report.noise_gap), float(report.penalty), float(report.residual)
    band = f"{100 * report.tolerance:.3g}%"
    if not math.isfinite(gap + penalty + report.stderr):
        return (
            "The loss is NaN or infinite: look for such values in the parameters and data, "
            "and for a negative or very large variance."
        )
    if report.holds:
        return f"The noise gap is within {band} of the penalty."
    if report.fails:
        size = (
            f"The noise gap is {abs(gap / penalty - 1):.0%} {'above' if gap > penalty else 'below'}"
            f" the penalty; the tolerance is {band}."
            if penalty
            else "The penalty is 0, but the noise gap is not."
        )
        if abs(residual) >= abs(gap - penalty - residual):
            return (
                f"{size} Most of the difference is the residual: noise shifts the mean "
                "prediction, and the model's errors do not average that shift away. The penalty "
                "leaves this term out. It is in general of the same order in the variance, so "
                "expect a closer fit to the data to help, and a smaller variance not to."
            )
        return (
            f"{size} Most of the difference is the remainder, of higher order in the variance: "
            "the noise is too large for the expansion, or crosses a kink of the model or the "
            "loss. Try a smaller variance."
        )
    if report.rounding >= report.stderr / 2**0.5:
        return (
            "Floating-point rounding is too large beside the penalty. "
            "Use a larger variance, or float64."
        )
    return f"The interval overlaps the edge of the {band} band round the penalty. Use more samples."
