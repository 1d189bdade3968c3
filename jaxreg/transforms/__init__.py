"""The Optax layer: links that go before an optimizer, and proximal optimizers."""

from jaxreg.transforms.gradient_noise import add_gradient_noise
from jaxreg.transforms.optimizers import prox_adam, prox_sgd
from jaxreg.transforms.penalty_gradients import add_jacobian_penalty, add_penalty

__all__ = ["add_gradient_noise", "add_jacobian_penalty", "add_penalty", "prox_adam", "prox_sgd"]
