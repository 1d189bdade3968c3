"""Regularizers that act on the targets."""

from jaxreg.losses.flipping import label_noise
from jaxreg.losses.mixing import mixup
from jaxreg.losses.smoothing import smoothed_cross_entropy

__all__ = ["label_noise", "mixup", "smoothed_cross_entropy"]
