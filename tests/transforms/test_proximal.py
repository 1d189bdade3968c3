import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet
from sklearn.preprocessing import scale

import jaxreg
from tests.penalties.kinds import KINDS
from tests.support import assert_close, assert_equal, descend, init_mlp, normal, squared_loss

OPTIMIZERS = {
    "sgd": lambda rate, penalty: jaxreg.prox_sgd(rate, penalty),
    "momentum": lambda rate, penalty: jaxreg.prox_sgd(rate, penalty, momentum=0.9),
    "nesterov": lambda rate, penalty: jaxreg.prox_sgd(rate, penalty, momentum=0.9, nesterov=True),
    "adam": jaxreg.prox_adam,
    "nadam": lambda rate, penalty: jaxreg.prox_adam(rate, penalty, nesterov=True),
    "rmsprop": jaxreg.prox_rmsprop,
    "adagrad": jaxreg.prox_adagrad,
}
BATCH = normal(32, 4), jnp.sin(normal(32, 4)[:, :1])


def mlp_loss(params):
    return squared_loss(params, BATCH)


@pytest.mark.exhaustive
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reaches_scikit_learns_solution_on_diabetes(name, l1_ratio):
    rate = {"sgd": 0.2, "adagrad": 0.2}.get(name, 1e-2)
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


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("sgd", optax.sgd(0.01)),
        ("momentum", optax.sgd(0.01, 0.9)),
        ("nesterov", optax.sgd(0.01, 0.9, nesterov=True)),
        ("adam", optax.adam(0.01)),
        ("nadam", optax.nadam(0.01)),
        ("rmsprop", optax.rmsprop(0.01)),
        ("adagrad", optax.adagrad(0.01)),
    ],
)
def test_strength_zero_is_the_optax_optimizer(name, peer):
    ours, params = OPTIMIZERS[name](0.01, jaxreg.elastic_net(0.0, 0.5)), init_mlp(4, 8, 1)
    steps = 15 if name == "rmsprop" else 50  # It then oscillates, which amplifies rounding.
    assert_close(descend(ours, mlp_loss, params, steps), descend(peer, mlp_loss, params, steps))
    w, gradients = normal(9), normal(200, 9)

    def updates(optimizer):
        def step(state, gradient):
            return optimizer.update(gradient, state, w)[::-1]

        return jax.lax.scan(step, optimizer.init(w), gradients)[1]

    assert_close(updates(ours), updates(peer))
    tiny = jax.tree.map(lambda w: 1e-12 * w, params)
    assert_close(*(each.update(tiny, each.init(params), params)[0] for each in (ours, peer)))


@pytest.mark.parametrize("penalty", [jaxreg.l1(0.1), jaxreg.l2(0.1), jaxreg.elastic_net(1, 0.5)])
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


@pytest.mark.exhaustive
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


def test_weight_decay_is_adamws_and_comes_before_the_prox():
    params, rate = init_mlp(4, 8, 1), optax.cosine_decay_schedule(0.01, 30)
    ours = jaxreg.prox_adam(rate, jaxreg.l1(0.0), weight_decay=0.5, decay_where=jaxreg.weights)
    peer = optax.adamw(rate, weight_decay=0.5, mask=jaxreg.select(params, jaxreg.weights))
    assert_close(descend(ours, mlp_loss, params, 30), descend(peer, mlp_loss, params, 30))
    both = jaxreg.prox_sgd(0.5, jaxreg.l1(1.0), weight_decay=1.0)
    assert descend(both, lambda w: 0.0, jnp.array([4.0, 0.9]), 1).tolist() == [1.5, 0]


def test_a_strength_warms_up_from_step_zero():
    penalty = jaxreg.l1(optax.linear_schedule(0.0, 1.0, 4))
    for optimizer in (
        jaxreg.prox_sgd(1.0, penalty),
        optax.chain(jaxreg.add_penalty(penalty), optax.sgd(1.0)),
    ):
        assert descend(optimizer, lambda w: 0.0, jnp.array(9.0), 6) == 9 - (0.25 + 0.5 + 0.75 + 2)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_parameters_lose_no_shrinkage_to_rounding(dtype):
    w = descend(jaxreg.prox_sgd(1e-3, jaxreg.l2(0.1)), lambda w: 0.0, jnp.ones(500, dtype), 1000)
    np.testing.assert_allclose(np.float32(w), 1.0001**-1000, atol=0.012)
    assert np.float32(w).mean() == pytest.approx(1.0001**-1000, abs=5e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_narrow_parameters_track_float32_under_small_steps(name):
    optimizer, w = OPTIMIZERS[name](1e-4, jaxreg.l1(0.1)), 1 + abs(normal(300))
    starts = w.astype(jnp.bfloat16), w.astype(jnp.bfloat16).astype(jnp.float32)
    narrow, wide = (np.float32(descend(optimizer, lambda w: 0.0, w, 500)) for w in starts)
    assert (starts[1] - narrow).mean() == pytest.approx(float((starts[1] - wide).mean()), rel=0.1)


def test_gradient_noise_does_not_knock_weights_off_zero():
    """The true gradient is half the strength, and its noise is ten times the strength."""
    optimizer = optax.chain(
        jaxreg.add_gradient_noise(0.2**2, key=0),
        jaxreg.prox_adam(optax.cosine_decay_schedule(1e-2, 8000), jaxreg.l1(0.02)),
    )
    targets = jnp.repeat(jnp.array([0.01, 0.5]), 500)
    w = descend(optimizer, lambda w: jnp.sum((w - targets) ** 2) / 2, normal(1000), 8000)
    assert jaxreg.sparsity(w[:500]) > 0.95
    assert w[500:].mean() == pytest.approx(0.48, abs=0.002)


def test_a_frozen_leaf_stays_and_keeps_its_share_of_a_budget():
    params = {"frozen": jnp.array([3.0]), "free": jnp.array([9.0])}
    for optimizer in (
        jaxreg.prox_sgd(0.1, jaxreg.l2_ball(5.0), weight_decay=1.0),
        jaxreg.project(jaxreg.l2_ball(5.0)),
    ):
        gradients = {"frozen": None, "free": jnp.zeros(1)}
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        assert updates["frozen"] is None
        assert_close(params["free"] + updates["free"], np.array([4.0]))


def test_an_optimizer_that_is_built_anew_compiles_nothing(caplog):
    optimizer = optax.inject_hyperparams(jaxreg.prox_adam)(0.1, jaxreg.max_norm(1, group_axis=0))
    w = normal(3, 2)
    state = optimizer.init(w)
    for is_logged in False, False, True:
        with jax.log_compiles(is_logged):
            _, state = optimizer.update(w, state, w)
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["weighted_l1", "group_lasso", "nuclear_norm", "l1_ball"])
def test_many_leaves_step_as_they_do_in_small_trees(kind):
    """Past 64 leaves, those of one type are stepped as a stack."""
    params = {f"{i:02}": normal(3 + i % 2, 2, seed=i) for i in range(70)}
    params["69"] = params["69"].astype(jnp.bfloat16)
    anchors = jax.tree.map(jnp.cos, params)

    def stepped(names, strength):
        own = {name: params[name] for name in names}
        penalty = KINDS[kind].make(strength, where=["0*", "69"] if kind == "l1_ball" else None)
        optimizer = jaxreg.prox_adam(
            0.1, penalty + jaxreg.l2(0.5, toward=anchors), weight_decay=0.1, decay_where="*1"
        )
        return descend(optimizer, lambda p: optax.tree.vdot(p, p).astype("float32"), own, 2)

    some = [*list(params)[:10], "41", "68", "69"] if kind == "l1_ball" else ["01", "68", "69"]
    whole, part = (
        jax.jit(lambda a, names=names: jax.jvp(lambda a: stepped(names, a), (a,), (1.0,)))(0.7)
        for names in (params, some)
    )
    assert_close([{name: tree[name] for name in some} for tree in whole], part)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["group_lasso", "min_max_norm", "l1_ball", "top_k"])
def test_each_device_of_a_shard_map_can_train_its_own_model(kind):
    def train(params):
        optimizer = jaxreg.prox_adam(0.1, KINDS[kind].make(0.5))
        return optimizer.update(params, optimizer.init(params), params)[0]

    params = [normal(8, 2, seed=i) for i in range(9)] + [normal(40_000, 2)]
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "models")
    both = jax.jit(
        jax.shard_map(train, mesh=mesh, in_specs=jax.P("models"), out_specs=jax.P("models"))
    )
    first = jax.tree.map(lambda w: np.asarray(w)[: len(w) // 2], (params, both(params)))
    assert_close(first[1], train(first[0]))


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
