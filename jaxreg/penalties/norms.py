"""L1, L2 and the elastic net."""

from jaxreg._core.arguments import fraction, nonnegative
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.types import Number
from jaxreg.penalties.penalty import Penalty
from jaxreg.penalties.terms import L1, L2


def l1(strength: Number, *, where: Where = None) -> Penalty:
    """`strength·Σ|w|`, with gradient 0 at zero. Its prox is the soft threshold.

    >>> print(jaxreg.l1(0.5).prox(jnp.array([2.0, -0.25]), 1.0))
    [1.5 0. ]
    """
    return Penalty((L1(nonnegative("strength", strength)),), (as_selection(where),))


def l2(strength: Number, *, where: Where = None) -> Penalty:
    """`(strength/2)·Σw²`. Its prox divides by `1 + step·strength`.

    >>> print(jaxreg.l2(0.5).value(jnp.array([3.0, 4.0])))
    6.25
    """
    return Penalty((L2(nonnegative("strength", strength)),), (as_selection(where),))


def elastic_net(strength: Number, l1_ratio: Number, *, where: Where = None) -> Penalty:
    """`l1(strength·l1_ratio) + l2(strength·(1 - l1_ratio))`, scaled as in scikit-learn.

    >>> jaxreg.elastic_net(1.0, 0.25)
    l1(0.25, where=None) + l2(0.75, where=None)
    """
    strength, ratio = nonnegative("strength", strength), fraction("l1_ratio", l1_ratio)
    return l1(strength * ratio, where=where) + l2(strength * (1 - ratio), where=where)
