"""Penalties and constraints on parameters, each with its value and its exact proximal step."""

from jaxreg.penalties.activations import activation_penalty, k_sparse, kl_sparsity
from jaxreg.penalties.balls import l1_ball, l2_ball
from jaxreg.penalties.bounds import box, non_negative
from jaxreg.penalties.cardinality import top_k
from jaxreg.penalties.custom import custom_constraint, custom_penalty
from jaxreg.penalties.groups import (
    group_lasso,
    max_norm,
    min_max_norm,
    sparse_group_lasso,
    unit_norm,
)
from jaxreg.penalties.inspection import Summary, summary
from jaxreg.penalties.matrices import nuclear_norm, orthogonality
from jaxreg.penalties.nonconvex import l0, mcp, scad
from jaxreg.penalties.norms import elastic_net, l1, l2
from jaxreg.penalties.penalty import Penalty
from jaxreg.penalties.zeros import sparsity

__all__ = [
    "Penalty",
    "Summary",
    "activation_penalty",
    "box",
    "custom_constraint",
    "custom_penalty",
    "elastic_net",
    "group_lasso",
    "k_sparse",
    "kl_sparsity",
    "l0",
    "l1",
    "l1_ball",
    "l2",
    "l2_ball",
    "max_norm",
    "mcp",
    "min_max_norm",
    "non_negative",
    "nuclear_norm",
    "orthogonality",
    "scad",
    "sparse_group_lasso",
    "sparsity",
    "summary",
    "top_k",
    "unit_norm",
]
