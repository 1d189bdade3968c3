"""Rules, by the name of their primitive. To add one, write it and list it here.

They read the backward pass, so a rule is named after the primitive that computes a gradient:
a lookup shows as `scatter-add`, a slice of a weight as `pad`, a bias as `reduce_sum`.
"""

from jaxreg.jacobian.parts import Rule
from jaxreg.jacobian.rules import arithmetic, views
from jaxreg.jacobian.rules.convolution import convolution
from jaxreg.jacobian.rules.dense import dense
from jaxreg.jacobian.rules.embedding import embedding

_SAME_ELEMENTS = "convert_element_type copy name pvary reshard sharding_constraint"

RULES: dict[str, Rule] = {
    "dot_general": dense,
    "conv_general_dilated": convolution,
    "scatter-add": embedding,
    "reduce_sum": arithmetic.bias,
    **dict.fromkeys(["add", "add_any"], arithmetic.add),
    **dict.fromkeys(["div", "mul", "neg"], arithmetic.scale),
    **dict.fromkeys(_SAME_ELEMENTS.split(), views.same),
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze"], views.reshape),
    "transpose": views.transpose,
    "rev": views.flip,
    "pad": views.pad,
    **dict.fromkeys(["concatenate", "stack"], views.join),
    **dict.fromkeys(["split", "unstack"], views.split),
}
