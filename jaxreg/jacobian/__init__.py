"""Per-example Jacobian norms, read off the model's jaxpr without forming the Jacobian.

The method, rules applied primitive by primitive, is that of Novak, Sohl-Dickstein and
Schoenholz (2022).
"""

from jaxreg.jacobian.norms import jacobian_norms, jacobian_penalty

__all__ = ["jacobian_norms", "jacobian_penalty"]
