"""Closed forms: what regularizers do to a quadratic loss, and what causes overfitting."""

from jaxreg.theory.legendre import Overfitting, overfitting
from jaxreg.theory.quadratics import l1_solution, l2_solution
from jaxreg.theory.risk import Risk, early_stopping_risk, ensemble_error, ridge_risk
from jaxreg.theory.shrinkage import (
    early_stopping_shrinkage,
    ridge_shrinkage,
    steps_for_strength,
    strength_for_steps,
)

__all__ = [
    "Overfitting",
    "Risk",
    "early_stopping_risk",
    "early_stopping_shrinkage",
    "ensemble_error",
    "l1_solution",
    "l2_solution",
    "overfitting",
    "ridge_risk",
    "ridge_shrinkage",
    "steps_for_strength",
    "strength_for_steps",
]
