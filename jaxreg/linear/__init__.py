"""Linear models, solved exactly: ridge, the lasso, the elastic net and any convex penalty.

The objective is `‖y - Xw - b‖²/(2n) + penalty`, with `b` unpenalized and X used as given.
"""

from jaxreg.linear.coding import Coding, sparse_code
from jaxreg.linear.convex import ConvexFit, solve
from jaxreg.linear.data import Weighting
from jaxreg.linear.l1_budget import constrained_lasso
from jaxreg.linear.leave_one_out import LeaveOneOut, ridge_loo
from jaxreg.linear.results import ConvergenceWarning, Fit
from jaxreg.linear.ridge_regression import (
    constrained_ridge,
    degrees_of_freedom,
    ridge,
    ridge_budget,
    strength_for_degrees,
)
from jaxreg.linear.sparse_regression import elastic_net, lasso, strength_grid
from jaxreg.linear.validation import CrossValidation, lasso_cv

__all__ = [
    "Coding",
    "ConvergenceWarning",
    "ConvexFit",
    "CrossValidation",
    "Fit",
    "LeaveOneOut",
    "Weighting",
    "constrained_lasso",
    "constrained_ridge",
    "degrees_of_freedom",
    "elastic_net",
    "lasso",
    "lasso_cv",
    "ridge",
    "ridge_budget",
    "ridge_loo",
    "solve",
    "sparse_code",
    "strength_for_degrees",
    "strength_grid",
]
