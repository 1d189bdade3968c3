"""Flax NNX layers whose rates can be swept. Needs the `flax` extra."""

from jaxreg.nnx.layers import Dropout, GaussianDropout, GaussianNoise, Hyperparameter
from jaxreg.nnx.purity import functional, stateful

__all__ = [
    "Dropout",
    "GaussianDropout",
    "GaussianNoise",
    "Hyperparameter",
    "functional",
    "stateful",
]
