"""Noise on weights, inputs and hidden units."""

from jaxreg.noise.gaussian import perturb, with_weight_noise

__all__ = ["perturb", "with_weight_noise"]
