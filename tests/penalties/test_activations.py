import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxreg
from tests.support import assert_close, assert_equal, normal

H = normal(8, 5)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (jaxreg.l1(0.5), lambda h: 0.5 * abs(h).sum((1, 2))),
        (jaxreg.l2(0.5), lambda h: 0.25 * (h**2).sum((1, 2))),
        (jaxreg.group_lasso(0.5, group_axis=-1), lambda h: 0.5 * jnp.linalg.norm(h, axis=1).sum(1)),
        (jaxreg.group_lasso(0.5, group_axis=1), lambda h: 0.5 * jnp.linalg.norm(h, axis=2).sum(1)),
    ],
)
def test_a_penalty_is_the_mean_over_examples(penalty, expected):
    h = normal(8, 3, 4)
    found = jax.value_and_grad(lambda h: jaxreg.activation_penalty(penalty, h))(h)
    assert_close(found, jax.value_and_grad(lambda h: expected(h).mean())(h))


def test_one_row_and_eight_equal_rows_agree():
    row = jax.nn.sigmoid(H[:1])
    penalty = jaxreg.l1(1.0, where="a") + jaxreg.mcp(0.1, 3.0, where="b")
    one, eight = ({"a": h, "b": h} for h in (row, jnp.tile(row, (8, 1))))
    assert_close(jaxreg.activation_penalty(penalty, one), jaxreg.activation_penalty(penalty, eight))
    assert_close(jaxreg.kl_sparsity(one, 0.1, 1.0), jaxreg.kl_sparsity(eight, 0.1, 1.0))


@pytest.mark.parametrize("target", [0.0, 0.05, 1.0])
def test_kl_sparsity_against_scipy(target, strict):
    h = jax.nn.sigmoid(normal(6, 3, 4))
    mean = np.asarray(h).mean((0, 1))
    expected = special.rel_entr(target, mean) + special.rel_entr(1 - target, 1 - mean)
    assert_close(jaxreg.kl_sparsity(h, target, 2.0), 2 * expected.sum())


def test_dead_and_saturated_units_are_pushed_back():
    value, gradient = jax.value_and_grad(jaxreg.kl_sparsity)(jnp.array([[0.0, 1.0]]), 0.1, 1.0)
    assert np.isfinite(value) and np.isfinite(gradient).all()
    assert np.sign(gradient).tolist() == [[-1, 1]]


def test_kl_sparsity_refuses_activations_that_are_not_shares():
    with pytest.raises(ValueError, match="between 0 and 1"):
        jaxreg.kl_sparsity(abs(H), 0.1, 1.0)
    value, gradient = jax.jit(jax.value_and_grad(jaxreg.kl_sparsity))(abs(H), 0.1, 1.0)
    assert np.isnan(value) and np.isnan(gradient).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("width", [7, 300])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_k_sparse_equals_a_stable_sort(signed, width, dtype, strict):
    x = jnp.concatenate(
        [normal(4, width), jnp.round(normal(4, width)) + 0.5, -jnp.ones((1, width))]
    )
    x = x.at[0, :2].set(jnp.array([jnp.inf, -jnp.inf])).astype(dtype)
    scores = np.float32(x) if signed else abs(np.float32(x))
    ranks = np.argsort(-scores, kind="stable").argsort()
    ks = [0, 1, 2, 5, width - 1, width]
    swept = jax.vmap(lambda k: jaxreg.k_sparse(x, k, signed=signed))(jnp.array(ks))
    for k, traced in zip(ks, swept, strict=True):
        expected = jnp.where(ranks < k, x, 0)
        assert_equal(jaxreg.k_sparse(x.T, k, axis=0, signed=signed).T, expected)
        assert_equal(traced, expected)
        assert traced.dtype == dtype


def test_k_sparse_passes_gradients_and_nan(float64):
    assert_equal(jax.grad(lambda h: jaxreg.k_sparse(h, 2).sum())(H), jaxreg.k_sparse(H, 2) != 0)
    assert np.isnan(jaxreg.k_sparse([1.0, 2.0, -np.nan], 1)[2])
    assert np.isnan(jax.vmap(lambda k: jaxreg.k_sparse(H, k))(jnp.array([-1, 1.5, 6]))).all()


def test_tables_integers_and_shards(shard_rows):
    counts = np.arange(16).reshape(4, 4) % 3 // 2
    for function in (
        lambda h: jaxreg.activation_penalty(jaxreg.l1(1.0), h),
        lambda h: jaxreg.kl_sparsity(h, 0.1, 1.0),
        lambda h: jaxreg.k_sparse(h, 1),
    ):
        for held in (counts.tolist(), pd.DataFrame(counts), shard_rows(counts)):
            assert_close(function(held), function(np.float32(counts)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="has only 5 entries"):
        jaxreg.k_sparse(H, 6)
    with pytest.raises(ValueError, match="axis is 2"):
        jaxreg.k_sparse(H, 1, axis=2)
    with pytest.raises(ValueError, match="must be a Penalty"):
        jaxreg.activation_penalty(0.1, H)
