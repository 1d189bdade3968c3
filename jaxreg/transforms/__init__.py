"""The Optax layer: links that go before an optimizer, and proximal optimizers."""

from jaxreg.transforms.gradient_noise import add_gradient_noise
from jaxreg.transforms.jacobian_links import (
    add_gauss_newton_penalty,
    add_input_jacobian_penalty,
    add_jacobian_penalty,
    add_loss_gradient_penalty,
)
from jaxreg.transforms.optimizers import prox_adam, prox_sgd
from jaxreg.transforms.penalty_gradients import add_penalty

__all__ = [
    "add_gauss_newton_penalty",
    "add_gradient_noise",
    "add_input_jacobian_penalty",
    "add_jacobian_penalty",
    "add_loss_gradient_penalty",
    "add_penalty",
    "prox_adam",
    "prox_sgd",
]
