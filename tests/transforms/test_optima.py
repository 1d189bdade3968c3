"""Where the optimizers end under groups and constraints, against other solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxreg
from tests.support import assert_close, assert_equal, descend, init_mlp, normal, squared_loss

RNG = np.random.default_rng(0)
# Columns of very different scales, so that Adam's metric is far from a multiple of the identity.
X = RNG.normal(size=(80, 12)) * np.tile([0.3, 1.0, 3.0], 4)
Y = X @ np.repeat([1.0, 0.0, -0.7, 0.0], 3) + 0.3 * RNG.normal(size=80)
STEPS = 4000
OPTIMIZERS = {
    "sgd": lambda penalty: jaxreg.prox_sgd(0.02, penalty, momentum=0.9, nesterov=True),
    "adam": lambda penalty: jaxreg.prox_adam(optax.cosine_decay_schedule(0.03, STEPS), penalty),
}


def loss(w):
    return jnp.mean((jnp.asarray(X) @ w.ravel() - Y) ** 2) / 2


def trained(optimizer):
    return descend(optimizer, loss, normal(4, 3), STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_group_lasso_reaches_skglms_solution(name):
    skglm = pytest.importorskip("skglm")
    expected = skglm.GroupLasso(3, 0.4, tol=1e-10, fit_intercept=False).fit(X, Y).coef_
    w = trained(OPTIMIZERS[name](jaxreg.group_lasso(0.4, group_axis=0)))
    np.testing.assert_allclose(w.ravel(), expected, atol=1e-5)
    assert_equal(w.ravel() == 0, expected == 0)
    assert (w == 0).all(axis=1).tolist() == [False, True, False, True]


def by_slsqp(slack):
    """The constrained optimum, in the positive and negative parts of w."""
    split = np.hstack([X, -X])
    found = scipy.optimize.minimize(
        lambda z: (np.mean((split @ z - Y) ** 2) / 2, split.T @ (split @ z - Y) / len(Y)),
        np.zeros(24),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * 24,
        constraints={"type": "ineq", "fun": lambda z: slack((z[:12] - z[12:]).reshape(4, 3), z)},
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    return (found.x[:12] - found.x[12:]).reshape(4, 3)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("constraint", "slack"),
    [
        (jaxreg.l1_ball(2.0), lambda w, parts: 2 - parts.sum()),
        (jaxreg.l2_ball(1.0), lambda w, _: 1 - (w**2).sum()),
        (jaxreg.max_norm(0.8, group_axis=0), lambda w, _: 0.64 - (w**2).sum(axis=1)),
        (jaxreg.box(-0.2, 0.6), lambda w, _: np.append(w + 0.2, 0.6 - w)),
        (jaxreg.non_negative(), lambda w, _: w.ravel()),
    ],
    ids=["l1_ball", "l2_ball", "max_norm", "box", "non_negative"],
)
def test_a_constraint_reaches_the_constrained_optimum(constraint, slack, name):
    w = trained(OPTIMIZERS[name](constraint))
    np.testing.assert_allclose(w, by_slsqp(slack), atol=2e-5)
    assert constraint.value(w) == 0


@pytest.mark.parametrize(
    "penalty",
    [
        jaxreg.nuclear_norm(0.5),
        jaxreg.sparse_group_lasso(0.3, 0.5, group_axis=0) + jaxreg.l2(0.1, toward=1.0),
        jaxreg.unit_norm(group_axis=0),
        jaxreg.mcp(0.1),
    ],
    ids=["nuclear_norm", "sum", "unit_norm", "mcp"],
)
def test_adam_ends_on_a_fixed_point_of_plain_proximal_descent(penalty):
    w = trained(OPTIMIZERS["adam"](penalty))
    np.testing.assert_allclose(penalty.prox(w - 0.1 * jax.grad(loss)(w), 0.1), w, atol=1e-5)


def test_top_k_ends_on_the_least_squares_fit_of_its_support():
    optimizer = jaxreg.prox_adam(optax.cosine_decay_schedule(0.03, 20_000), jaxreg.top_k(6))
    w = descend(optimizer, loss, normal(12), 20_000)
    support = np.flatnonzero(w)
    assert len(support) == 6
    np.testing.assert_allclose(w[support], np.linalg.lstsq(X[:, support], Y)[0], atol=1e-5)


def test_project_keeps_any_optimizer_feasible_but_only_sgd_optimal():
    ball, rate = jaxreg.l2_ball(1.0), optax.cosine_decay_schedule(0.05, STEPS)
    sgd, adam = (
        trained(optax.chain(f(rate), jaxreg.project(ball))) for f in (optax.sgd, optax.adam)
    )
    assert ball.value(sgd) == ball.value(adam) == 0
    assert_close(sgd, by_slsqp(lambda w, _: 1 - (w**2).sum()), 2e-5)
    assert loss(adam) > 1.05 * loss(sgd)
    with pytest.raises(ValueError, match="l1 is a penalty"):
        jaxreg.project(jaxreg.l1(0.1))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rounding_never_leaves_a_box(dtype):
    box, w = jaxreg.box(-0.25, 0.125), (0.1 * normal(2000)).astype(dtype)
    for link in jaxreg.project(box), jaxreg.prox_sgd(1.0, box), jaxreg.prox_adam(1.0, box):
        updates, _ = link.update(normal(2000, seed=1).astype(dtype), link.init(w), w)
        moved = optax.apply_updates(w, updates)
        assert (moved.min(), moved.max()) == (-0.25, 0.125)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "penalty",
    [
        jaxreg.group_lasso(1e-4, group_axis=-1),
        jaxreg.nuclear_norm(1e-4),
        jaxreg.mcp(1e-4),
        jaxreg.l0(1e-6),
        jaxreg.max_norm(0.7, group_axis=-1),
        jaxreg.l1_ball(6.0),
        jaxreg.l2_ball(2.0),
        jaxreg.top_k(fraction=optax.linear_schedule(1.0, 0.6, 100)),
    ],
    ids=lambda penalty: penalty.terms[0].name,
)
def test_adam_does_not_wipe_a_body_that_has_had_no_gradient(penalty):
    params, batch = init_mlp(4, 8, 1), (normal(32, 4), jnp.sin(normal(32, 4)[:, :1]))
    params[1] = optax.tree.zeros_like(params[1])
    result = descend(jaxreg.prox_adam(0.02, penalty), lambda p: squared_loss(p, batch), params, 500)
    assert squared_loss(result, batch) < 0.25 * squared_loss(params, batch)
