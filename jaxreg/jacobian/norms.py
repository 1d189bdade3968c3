"""The Jacobian-norm penalty."""

import jax

from jaxreg._core.arguments import count, nonnegative
from jaxreg._core.compiled import compiled
from jaxreg._core.data import as_arrays
from jaxreg._core.dtypes import cast_like
from jaxreg._core.keys import Stream, numbered, sampler, stream
from jaxreg._core.leaves import Leaves, Mask
from jaxreg._core.selection import Where, as_selection
from jaxreg._core.types import ApplyFn, Key, Number, PyTree
from jaxreg.jacobian.engine import Jacobian


def jacobian_norms(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree, *, where: Where = None
) -> jax.Array:
    """Σ_outputs ‖∇_W ŷ‖² for each example, with shape (batch,). Exact and differentiable.

    `apply_fn(params, inputs)` is any deterministic function that is batched on axis 0.

    >>> x = jnp.array([[3.0, 4.0], [1.0, 0.0]])
    >>> print(jaxreg.jacobian_norms(lambda w, x: x @ w, jnp.ones(2), x))
    [25.  1.]
    """
    return _norms(apply_fn, *model_arguments(params, inputs, where), None, None)


def jacobian_penalty(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    variance: Number,
    *,
    where: Where = None,
    probes: int | None = None,
    key: Key | None = None,
) -> jax.Array:
    """`variance·mean(jacobian_norms(...))`: the textbook equivalent of weight noise.

    The exact value takes one backward pass per output. With `probes` and a `key` it is an
    unbiased estimate from that many random output directions for each example.

    >>> x = jnp.array([[3.0, 4.0], [1.0, 0.0]])
    >>> print(jaxreg.jacobian_penalty(lambda w, x: x @ w, jnp.ones(2), x, 0.5))
    6.5
    """
    variance, source = nonnegative("variance", variance), None
    if probes is not None:
        if key is None:
            raise ValueError("probes are random: pass key= as well")
        probes, source = count("probes", probes), stream(key, "probes")
    norms = _norms(apply_fn, *model_arguments(params, inputs, where), probes, source)
    return cast_like(variance, norms) * norms.mean()


def model_arguments(params: PyTree, inputs: PyTree, where: Where) -> tuple[PyTree, PyTree, Mask]:
    """Parameters and inputs as arrays, and the mask of the selected parameters."""
    params = as_arrays(params, "params")
    return params, as_arrays(inputs, "inputs"), as_selection(where).mask(Leaves.of(params))


@compiled
def _norms(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    selected: Mask,
    probes: int | None,
    source: Stream | None,
) -> jax.Array:
    jacobian = Jacobian(apply_fn, params, inputs, selected)
    if probes is None or source is None:
        return jacobian.squared_norms()

    def probe(k: jax.Array) -> tuple[jax.Array, None]:
        shape = (jacobian.batch, jacobian.width)
        return jax.random.rademacher(sampler(numbered(source, k)), shape, jacobian.dtype), None

    return jacobian.contract(probe, probes) / probes
