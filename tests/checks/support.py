import jax
import jax.numpy as jnp

ONE = jnp.ones(1)


def square(w, x):
    return w**2 * x


def linear(w, x):
    return x @ w


def words(report):
    return " ".join(str(report).split())


def coverage(check, exact, seeds=600):
    """How often the interval of `check(seed)` holds the exact value."""
    low, high = jax.vmap(check)(jnp.arange(seeds)).interval
    return float(jnp.mean((low <= exact) & (exact <= high)))
