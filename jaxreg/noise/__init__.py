"""Noise and dropout on weights, inputs and hidden units."""

from jaxreg.noise.averaging import Prediction
from jaxreg.noise.gaussian import perturb
from jaxreg.noise.inference import monte_carlo_dropout
from jaxreg.noise.multiplicative import dropout, gaussian_dropout
from jaxreg.noise.noisy_losses import with_input_noise, with_weight_noise

__all__ = [
    "Prediction",
    "dropout",
    "gaussian_dropout",
    "monte_carlo_dropout",
    "perturb",
    "with_input_noise",
    "with_weight_noise",
]
