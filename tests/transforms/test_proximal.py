import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet
from sklearn.preprocessing import scale

import jaxreg
from tests.support import assert_close, assert_equal, descend, init_mlp, normal, squared_loss

OPTIMIZERS = {
    "sgd": lambda rate, penalty: jaxreg.prox_sgd(rate, penalty),
    "momentum": lambda rate, penalty: jaxreg.prox_sgd(rate, penalty, momentum=0.9),
    "adam": jaxreg.prox_adam,
}
BATCH = normal(32, 4), jnp.sin(normal(32, 4)[:, :1])


def mlp_loss(params):
    return squared_loss(params, BATCH)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize(("name", "rate"), [("sgd", 0.2), ("momentum", 1e-2), ("adam", 1e-2)])
def test_reaches_scikit_learns_solution_on_diabetes(name, rate, l1_ratio):
    x, y = map(scale, load_diabetes(return_X_y=True))
    expected = ElasticNet(0.03, l1_ratio=l1_ratio, tol=1e-12, max_iter=100_000).fit(x, y + 1)
    penalty = jaxreg.elastic_net(0.03, l1_ratio, where=jaxreg.weights)
    result = descend(
        OPTIMIZERS[name](optax.cosine_decay_schedule(rate, 5000), penalty),
        lambda p: jnp.mean((jnp.asarray(x) @ p["w"] + p["b"] - (y + 1)) ** 2) / 2,
        {"w": jnp.zeros(10), "b": jnp.zeros(())},
        5000,
    )
    np.testing.assert_allclose(result["w"], expected.coef_, atol=2e-6)
    np.testing.assert_allclose(result["b"], expected.intercept_, atol=1e-5)
    assert_equal(result["w"] == 0, expected.coef_ == 0)
    assert (expected.coef_ == 0).sum() >= 2


def test_adam_thresholds_each_coordinate_with_its_own_step():
    optimizer = jaxreg.prox_adam(optax.cosine_decay_schedule(0.05, 2000), jaxreg.l1(0.1))
    w = descend(
        optimizer, lambda w: (w[0] - 0.05) ** 2 / 2 + 50 * (w[1] - 1) ** 2, jnp.ones(2) / 2, 2000
    )
    assert w[0] == 0
    assert w[1] == pytest.approx(0.999, abs=1e-6)


def test_momentum_uses_its_true_gain_from_the_first_step():
    optimizer = jaxreg.prox_sgd(0.1, jaxreg.l1(1.0), momentum=0.9)
    w = descend(optimizer, lambda w: w @ jnp.array([0.99, -1.5]), jnp.zeros(2), 3)
    assert w.tolist() == pytest.approx([0, 0.1 * 0.5 * (1 + 1.9 + 2.71)])


@pytest.mark.parametrize(
    ("name", "peer"),
    [("sgd", optax.sgd(0.01)), ("momentum", optax.sgd(0.01, 0.9)), ("adam", optax.adam(0.01))],
)
def test_strength_zero_is_the_optax_optimizer(name, peer):
    ours, params = OPTIMIZERS[name](0.01, jaxreg.elastic_net(0.0, 0.5)), init_mlp(4, 8, 1)
    assert_close(descend(ours, mlp_loss, params, 50), descend(peer, mlp_loss, params, 50))
    tiny = jax.tree.map(lambda w: 1e-12 * w, params)
    assert_close(*(each.update(tiny, each.init(params), params)[0] for each in (ours, peer)))


@pytest.mark.parametrize("penalty", [jaxreg.l1(1e-3), jaxreg.l2(1e-3), jaxreg.elastic_net(1, 0.5)])
def test_adam_moves_a_weight_without_gradient_by_at_most_the_rate(penalty):
    w = jnp.array([1.0, -0.5, 20.0])
    moved = jnp.abs(w - descend(jaxreg.prox_adam(1e-2, penalty), lambda w: 0.0, w, 1))
    assert (moved <= 1e-2 + 1e-6).all()
    assert (moved > 0.9e-2).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_network_trains_under_a_zero_head(name):
    params = init_mlp(4, 8, 1)
    params[1] = optax.tree.zeros_like(params[1])
    trained = descend(OPTIMIZERS[name](0.02, jaxreg.l1(1e-4)), mlp_loss, params, 500)
    assert mlp_loss(trained) < 0.2 * mlp_loss(params)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_gradient_through_training_matches_finite_differences(name, float64):
    def outcome(strength):
        optimizer = OPTIMIZERS[name](0.05, jaxreg.elastic_net(strength, 0.5))
        return descend(optimizer, lambda w: jnp.sum((w[:2] - 2) ** 2), jnp.ones(3), 8).sum()

    assert_close(jax.grad(outcome)(0.3), (outcome(0.3 + 1e-6) - outcome(0.3 - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_parameters_keep_their_dtype_and_reach_zero(dtype, strict):
    optimizer = jaxreg.prox_adam(0.1, jaxreg.l1(1.0))
    w = descend(optimizer, lambda w: (1e-4 * w).sum(), jnp.array([0.33, -0.7], dtype), 10)
    assert w.dtype == dtype
    assert w.tolist() == [0, 0]


def test_statistics_and_integers_do_not_move():
    params = {"w": jnp.ones(2), "batch_stats": {"mean": jnp.ones(2)}, "n": jnp.array(3), "x": None}
    optimizer = jaxreg.prox_adam(0.1, jaxreg.l1(1.0))
    moved = optax.apply_updates(params, optimizer.update(params, optimizer.init(params), params)[0])
    assert (moved["w"] < 1).all()
    assert_equal({**moved, "w": None}, {**params, "w": None})


def test_misuse_is_named():
    with pytest.raises(ValueError, match="penalty must be a Penalty"):
        jaxreg.prox_adam(0.1, 1e-4)
    w, penalty = jnp.ones(2), jaxreg.l1(0.1)
    with pytest.raises(ValueError, match="this optimizer's init"):
        jaxreg.prox_adam(0.1, penalty).update(w, jaxreg.prox_sgd(0.1, penalty).init(w), w)
