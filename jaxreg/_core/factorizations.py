"""Matrix factorizations that never reach the CPU as a batch.

On JAX 0.10, a batched LAPACK call waits for XLA's threads while it holds one of them. As many such
calls at once as there are cores hang the process.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

PRIMITIVES = frozenset(
    {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"}
    | {"qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
)


def unbatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, and of static keywords. On CPU, `vmap` runs its lanes in turn."""

    def run(*arrays: jax.Array, **options: Any) -> Any:
        def plain(*arrays: jax.Array) -> Any:
            return function(*arrays, **options)

        if jax.default_backend() != "cpu":
            return plain(*arrays)
        in_turn = jax.custom_jvp(
            lambda *arrays: jax.custom_batching.sequential_vmap(plain)(*arrays)
        )
        in_turn.defjvp(functools.partial(jax.jvp, plain))
        return in_turn(*arrays)

    return run


svd = unbatched(functools.partial(jnp.linalg.svd, full_matrices=False))
qr = unbatched(jnp.linalg.qr)
eigh = unbatched(jnp.linalg.eigh)
