"""Numerical checks of whether a regularizer does what theory says it does."""

from jaxreg.checks.dropout_checks import DropoutReport, ScalingReport, dropout, weight_scaling
from jaxreg.checks.ensemble_check import EnsembleReport, ensemble
from jaxreg.checks.gradient_check import GradientReport, weight_noise_gradient
from jaxreg.checks.label_check import LabelReport, label_smoothing
from jaxreg.checks.noise_checks import input_noise, weight_noise
from jaxreg.checks.noise_report import NoiseReport
from jaxreg.checks.report import Report
from jaxreg.checks.shrinkage_checks import (
    ShrinkageReport,
    StoppingReport,
    early_stopping,
    l2_shrinkage,
)

__all__ = [
    "DropoutReport",
    "EnsembleReport",
    "GradientReport",
    "LabelReport",
    "NoiseReport",
    "Report",
    "ScalingReport",
    "ShrinkageReport",
    "StoppingReport",
    "dropout",
    "early_stopping",
    "ensemble",
    "input_noise",
    "l2_shrinkage",
    "label_smoothing",
    "weight_noise",
    "weight_noise_gradient",
    "weight_scaling",
]
