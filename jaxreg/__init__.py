"""Regularization for JAX: penalties, proximal optimizers, noise and the Jacobian-norm penalty."""

from jaxreg import checks
from jaxreg._core.selection import select
from jaxreg._core.weights import weights
from jaxreg.jacobian import (
    JacobianRoutes,
    gauss_newton_penalty,
    gauss_newton_traces,
    input_jacobian_norms,
    input_jacobian_penalty,
    jacobian_norms,
    jacobian_penalty,
    jacobian_routes,
    loss_gradient_norms,
    loss_gradient_penalty,
)
from jaxreg.noise import perturb, with_weight_noise
from jaxreg.penalties import Penalty, elastic_net, l1, l2, sparsity
from jaxreg.training import (
    Configuration,
    EarlyStopping,
    EarlyStoppingState,
    FitResult,
    FitState,
    SweepResult,
    early_stopping,
    fit,
    grid,
    sweep,
)
from jaxreg.transforms import (
    add_gauss_newton_penalty,
    add_gradient_noise,
    add_input_jacobian_penalty,
    add_jacobian_penalty,
    add_loss_gradient_penalty,
    add_penalty,
    prox_adam,
    prox_sgd,
)

__version__ = "0.2.0"

__all__ = [
    "Configuration",
    "EarlyStopping",
    "EarlyStoppingState",
    "FitResult",
    "FitState",
    "JacobianRoutes",
    "Penalty",
    "SweepResult",
    "add_gauss_newton_penalty",
    "add_gradient_noise",
    "add_input_jacobian_penalty",
    "add_jacobian_penalty",
    "add_loss_gradient_penalty",
    "add_penalty",
    "checks",
    "early_stopping",
    "elastic_net",
    "fit",
    "gauss_newton_penalty",
    "gauss_newton_traces",
    "grid",
    "input_jacobian_norms",
    "input_jacobian_penalty",
    "jacobian_norms",
    "jacobian_penalty",
    "jacobian_routes",
    "l1",
    "l2",
    "loss_gradient_norms",
    "loss_gradient_penalty",
    "perturb",
    "prox_adam",
    "prox_sgd",
    "select",
    "sparsity",
    "sweep",
    "weights",
    "with_weight_noise",
]
