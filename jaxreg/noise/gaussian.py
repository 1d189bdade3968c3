"""Gaussian noise on any tree, and on the weights that a loss sees."""

from typing import Any

from jaxreg._core.arguments import nonnegative
from jaxreg._core.data import as_arrays
from jaxreg._core.keys import stream
from jaxreg._core.leaves import Leaves
from jaxreg._core.selection import Selection, Where, as_selection
from jaxreg._core.types import Key, LossFn, Number, PyTree
from jaxreg.noise.draws import add_noise


def perturb(key: Key | None, tree: PyTree, variance: Number, *, where: Where = None) -> PyTree:
    """Add independent N(0, variance) noise to inputs, hidden units or weights.

    With `key=None` it adds nothing, which suits evaluation.

    >>> noisy = jaxreg.perturb(0, jnp.zeros(100_000), 4.0)
    >>> print(f"{noisy.std():.1f}")
    2.0
    """
    return _perturb(key, "perturb", tree, nonnegative("variance", variance), as_selection(where))


def with_weight_noise(loss_fn: LossFn, variance: Number, *, where: Where = None) -> LossFn:
    """Make `loss_fn(params, batch, key)` see `params + ε`, with ε ~ N(0, variance).

    Each call makes one draw, which the batch shares. `loss_fn` receives `key` unchanged, and
    what it draws from it is independent of ε.

    >>> loss = jaxreg.with_weight_noise(lambda w, batch, key: jnp.mean(w**2), 0.25)
    >>> print(f"{loss(jnp.zeros(100_000), None, 0):.2f}")
    0.25
    """
    variance, selection = nonnegative("variance", variance), as_selection(where)
    # Nested wrappers all get the same key, and must not add the same noise.
    depth = getattr(loss_fn, "weight_noise_depth", 0) + 1

    def noisy_loss(params: PyTree, batch: PyTree, key: Any) -> Any:
        noisy = _perturb(key, f"weight noise {depth}", params, variance, selection)
        return loss_fn(noisy, batch, key)

    vars(noisy_loss)["weight_noise_depth"] = depth
    return noisy_loss


def _perturb(
    key: Key | None, salt: str, tree: PyTree, variance: Number, selection: Selection
) -> PyTree:
    if key is None:
        return tree
    leaves = Leaves.of(as_arrays(tree, "tree"))
    return add_noise(stream(key, salt), leaves, selection.mask(leaves), variance)
