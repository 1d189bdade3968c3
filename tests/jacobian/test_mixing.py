"""Which models count as mixing examples. Both kinds must come out exact."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.jacobian.support import assert_exact
from tests.support import assert_close, brute_force_norms, normal

tanh = jnp.tanh


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


def time_major(x):
    return x.swapaxes(0, 1).reshape(-1, 12)


def choice(x):
    return (x[:, 0, 0] > 0).astype(int)


# Each is model(w, x) for w of shape (12, 12) and x of shape (batch, 2, 12).
SEPARATE = {
    "own row": lambda w, x: tanh(x @ w)[jnp.arange(len(x)), choice(x)],
    "own row, by NumPy": lambda w, x: tanh(x @ w)[np.arange(len(x)), choice(x)],
    "own column": lambda w, x: tanh(x @ w).swapaxes(0, 1)[choice(x), jnp.arange(len(x))],
    "own rows": lambda w, x: tanh(x @ w)[jnp.arange(len(x))[:, None], (x[..., 0] > 0).astype(int)],
    "time major": lambda w, x: tanh(time_major(x) @ w).reshape(2, -1, 12).sum(0),
    "map over rows": lambda w, x: jax.lax.map(lambda row: tanh(row @ w), x),
    "factorization": lambda w, x: jnp.linalg.cholesky((x @ w) @ (x @ w).mT + jnp.eye(2)),
    "printing": lambda w, x: (jax.debug.print("{}", x.mean()), tanh(x @ w))[1],
    "reversed gradient": lambda w, x: tanh(with_backward(jnp.negative)(x @ w)),
}
MIXING = {
    "batch norm": lambda w, x: jax.nn.standardize(x @ w, axis=0),
    "stopped mean": lambda w, x: tanh(x @ w - jax.lax.stop_gradient(x.mean(0))),
    "attention over rows": lambda w, x: jax.nn.softmax(x[:, 0] @ w @ x[:, 1].T) @ x[:, 0],
    "pairwise output": lambda w, x: tanh(x[:, 0] @ w @ x[:, 1].T),
    "running sum": lambda w, x: tanh(jnp.cumsum(x @ w, axis=0)),
    "reversed": lambda w, x: tanh(x @ w)[::-1],
    "rolled": lambda w, x: tanh(x @ w + jnp.roll(x, 1, 0)),
    "sorted": lambda w, x: tanh(jnp.sort(x, axis=0) @ w),
    "first row": lambda w, x: tanh((x - x[:1]) @ w),
    "scrambled": lambda w, x: tanh(x.reshape(2, len(x), 12).swapaxes(0, 1) @ w),
    "row number": lambda w, x: tanh(x @ w * jnp.arange(len(x))[:, None, None]),
    "row constants": lambda w, x: tanh(x @ w * np.arange(len(x))[:, None, None]),
    "fixed dropout": lambda w, x: (x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)) @ w,
    "divided by the batch": lambda w, x: tanh(x @ w) / len(x),
    "counted batch": lambda w, x: tanh(x @ w) / jnp.ones(len(x)).sum(),
    "fixed batch": lambda w, x: tanh(x.reshape(3, 24)[:, :12] @ w),
    "special batch of one": lambda w, x: tanh(x @ w) * (2.0 if len(x) == 1 else 1.0),
    "squeezed on the way": lambda w, x: jax.nn.softmax((x @ w)[..., :2].squeeze(), axis=1),
    "scan over rows": lambda w, x: jax.lax.scan(lambda h, r: (tanh(h + r @ w),) * 2, x[0], x)[1],
    "mean in a branch": lambda w, x: jax.lax.cond(w[0, 0] > 9, tanh, lambda h: h - h.mean(), x @ w),
    "gathered rows": lambda w, x: tanh(x @ w)[(x[:, 0, 0] > 0).astype(int)],
    "scattered rows": lambda w, x: tanh(x.at[(x[:, 0, 0] > 9).astype(int)].add(x) @ w),
    "shifted window": lambda w, x: nn.avg_pool((x @ w)[None], (3, 1), padding="SAME")[0],
    "next row": lambda w, x: tanh(x @ w)[jnp.arange(len(x)) - 1, choice(x)],
    "row number as a column": lambda w, x: tanh(x @ w)[jnp.arange(len(x)), 0, jnp.arange(len(x))],
    "own and other rows": lambda w, x: tanh(x @ w)[choice(x), jnp.arange(len(x)) % 2],
    "time major, read as batch major": lambda w, x: tanh(time_major(x) @ w).reshape(-1, 24),
    "both orders": lambda w, x: tanh((time_major(x) + x.reshape(-1, 12)) @ w).reshape(-1, 24),
    "map that sees the batch": lambda w, x: jax.lax.map(lambda row: tanh(row @ w + x.sum(0)), x),
    "factorization over rows": lambda w, x: jnp.linalg.qr((x[:, 0] @ w)[:, :1])[0],
    "solver over rows": lambda w, x: jax.lax.custom_linear_solve(
        lambda v: v - v.mean(0) / 2, tanh(x @ w), lambda _, b: b + b.mean(0), symmetric=True
    ),
    "centred gradient": lambda w, x: tanh(with_backward(lambda g: g - g.mean(0))(x @ w)),
    "gradient over the batch size": lambda w, x: tanh(with_backward(lambda g: g / len(g))(x @ w)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SEPARATE | MIXING)
def test_small_programs(name, float64):
    model, w, x = (SEPARATE | MIXING)[name], normal(12, 12) / 3, normal(3, 2, 12)
    assert_exact(model, w, x)
    assert bool(jaxreg.jacobian_routes(model, w, x).mixing) == (name in MIXING)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ["own row", "time major", "running sum"])
def test_the_smallest_batches(name, batch, float64):
    assert_exact((SEPARATE | MIXING)[name], normal(12, 12) / 3, normal(batch, 2, 12))


def test_probes_take_one_pass_through_the_batch_and_stay_unbiased():
    model, w, x = MIXING["batch norm"], normal(12, 12) / 3, normal(5, 2, 12)
    routes = jaxreg.jacobian_routes(model, w, x, probes=1)
    assert routes.backward_passes == 1
    assert "reduce_sum works along the batch" in str(routes)
    estimates = jax.vmap(lambda key: jaxreg.jacobian_penalty(model, w, x, 1.0, probes=1, key=key))(
        jnp.arange(4000)
    )
    error = 4 * estimates.std() / 4000**0.5
    assert error < 0.03 * estimates.mean()
    assert_close(estimates.mean(), brute_force_norms(model, w, x).mean(), 0, error)
