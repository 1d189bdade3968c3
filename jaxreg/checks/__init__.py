"""Numerical checks of whether a regularizer equals the penalty that theory says it does."""

from jaxreg.checks.report import WeightNoiseReport
from jaxreg.checks.weight_noise_check import weight_noise

__all__ = ["WeightNoiseReport", "weight_noise"]
