"""Penalties on parameters, each with its value and its exact proximal step."""

from jaxreg.penalties.norms import elastic_net, l1, l2
from jaxreg.penalties.penalty import Penalty
from jaxreg.penalties.zeros import sparsity

__all__ = ["Penalty", "elastic_net", "l1", "l2", "sparsity"]
