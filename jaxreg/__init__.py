"""Regularization for JAX: penalties, proximal optimizers, noise and the Jacobian-norm penalty."""

from jaxreg import checks
from jaxreg._core.selection import select
from jaxreg._core.weights import weights
from jaxreg.jacobian import jacobian_norms, jacobian_penalty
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
    add_gradient_noise,
    add_jacobian_penalty,
    add_penalty,
    prox_adam,
    prox_sgd,
)

__version__ = "0.1.0"

__all__ = [
    "Configuration",
    "EarlyStopping",
    "EarlyStoppingState",
    "FitResult",
    "FitState",
    "Penalty",
    "SweepResult",
    "add_gradient_noise",
    "add_jacobian_penalty",
    "add_penalty",
    "checks",
    "early_stopping",
    "elastic_net",
    "fit",
    "grid",
    "jacobian_norms",
    "jacobian_penalty",
    "l1",
    "l2",
    "perturb",
    "prox_adam",
    "prox_sgd",
    "select",
    "sparsity",
    "sweep",
    "weights",
    "with_weight_noise",
]
