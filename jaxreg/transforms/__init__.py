"""The Optax layer: links that go before an optimizer, and proximal optimizers."""

from jaxreg.transforms.gradient_noise import add_gradient_noise
from jaxreg.transforms.jacobian_links import (
    add_gauss_newton_penalty,
    add_input_jacobian_penalty,
    add_jacobian_penalty,
    add_loss_gradient_penalty,
)
from jaxreg.transforms.method import Leaf, Method, Move
from jaxreg.transforms.optimizers import prox_adagrad, prox_adam, prox_rmsprop, prox_sgd
from jaxreg.transforms.penalty_gradients import add_penalty
from jaxreg.transforms.projection import project
from jaxreg.transforms.proximal import proximal

__all__ = [
    "Leaf",
    "Method",
    "Move",
    "add_gauss_newton_penalty",
    "add_gradient_noise",
    "add_input_jacobian_penalty",
    "add_jacobian_penalty",
    "add_loss_gradient_penalty",
    "add_penalty",
    "project",
    "prox_adagrad",
    "prox_adam",
    "prox_rmsprop",
    "prox_sgd",
    "proximal",
]
