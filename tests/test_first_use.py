"""Where people stumble with tables and NNX models."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxreg
from jaxreg import linear
from tests.support import assert_close, normal

TABLE = pd.DataFrame(np.asarray(normal(12, 3)), columns=list("abc"), index=range(30, 42))
TARGET = TABLE["a"] - TABLE["b"]


def error(w, batch, key=None):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def fitted(data, **options):
    return jaxreg.fit(error, jnp.zeros(3), optax.sgd(0.1), data, key=0, steps=2, **options)


def test_the_same_labels_in_another_order_are_refused():
    turned, swapped = TARGET[::-1], TABLE[list("cab")]
    for call in [
        lambda: linear.ridge(TABLE, turned, 1),
        lambda: linear.lasso(TABLE, TARGET, 1, sample_weight=turned.abs()),
        lambda: jaxreg.k_fold((TABLE, turned), 2, key=0),
        lambda: fitted((TABLE, turned)),
        lambda: fitted((TABLE, TARGET), validation=(swapped, TARGET), metric_fn=error),
        lambda: jaxreg.sweep(lambda *_: 0, [1.0], key=0, args=((TABLE, TARGET), (swapped, TARGET))),
    ]:
        with pytest.raises(ValueError, match="in different orders"):
            call()
    assert not fitted((TABLE, TARGET), validation=(TABLE[::-1], turned), metric_fn=error).diverged


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["x"] * 12, "column 'd' has 'x'"),
        (pd.array([1, None] * 6, "Int64"), "column 'd' has no value in row .*31"),
        ([1, 2, np.nan] * 4, "column 'd' has no value in row .*32"),
    ],
)
def test_a_bad_column_is_named(column, message):
    with pytest.raises(ValueError, match=message):
        linear.ridge(TABLE.assign(d=column), TARGET, 1)


def test_folds_by_label():
    cities = pd.Series(list("xxyyyzzzzxxx"))
    folds = jaxreg.k_fold((TABLE, TARGET), cities, key=None)
    assert ["".join(cities[held]) for _, held in folds.rows] == ["xxxxx", "yyy", "zzzz"]


def test_leave_one_out_finds_its_own_strengths():
    noisy = TARGET + np.asarray(normal(12))
    for scale in (1e-6, 1e6):
        loo = linear.ridge_loo(scale * TABLE, noisy)
        assert loo.degrees[0] < 0.05
        assert loo.degrees[-1] > 2.99


def test_the_stateless_function_takes_trained_statistics():
    rngs, x = nnx.Rngs(0), 5 + normal(8, 3)
    model = nnx.Sequential(nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    (stateless, _), (apply_fn, params) = jaxreg.nnx.functional(model), jaxreg.nnx.stateful(model)

    def loss(params, batch, key):
        outputs, state = apply_fn(params, batch[0], key)
        return jnp.mean(outputs**2), {"state": state}

    chain = optax.chain(jaxreg.add_jacobian_penalty(stateless, 0.1), optax.sgd(0.1))
    trained = jaxreg.fit(loss, params, chain, (x, x), key=0, steps=5).params
    nnx.update(model, trained)
    model.eval()
    assert_close(stateless(trained, x), model(x))
    assert_close(jaxreg.monte_carlo_dropout(stateless, trained, x, key=0).weight_scaled, model(x))
    with pytest.raises(ValueError, match=r"nnx\.functional"):
        jaxreg.jacobian_norms(apply_fn, trained, x)
