"""Per-example Jacobian norms, read off the model's backward pass without forming the Jacobian.

The method, rules applied primitive by primitive, is that of Novak, Sohl-Dickstein and
Schoenholz (2022).
"""

from jaxreg.jacobian.loss_norms import (
    gauss_newton_penalty,
    gauss_newton_traces,
    loss_gradient_norms,
    loss_gradient_penalty,
)
from jaxreg.jacobian.norms import (
    input_jacobian_norms,
    input_jacobian_penalty,
    jacobian_norms,
    jacobian_penalty,
)
from jaxreg.jacobian.routes import JacobianRoutes, Route, jacobian_routes

__all__ = [
    "JacobianRoutes",
    "Route",
    "gauss_newton_penalty",
    "gauss_newton_traces",
    "input_jacobian_norms",
    "input_jacobian_penalty",
    "jacobian_norms",
    "jacobian_penalty",
    "jacobian_routes",
    "loss_gradient_norms",
    "loss_gradient_penalty",
]
