"""What holds for every penalty and constraint, and for their sums."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg
from tests.penalties.kinds import CONSTRAINTS, KINDS, NON_NEGATIVE, PENALTIES, summed
from tests.support import assert_close, assert_equal, normal

A, W = 0.6, normal(4, 2)
LINE = np.arange(-160, 161) / 40
PLANE = np.stack(np.meshgrid(LINE, LINE), -1).reshape(-1, 1, 2)


def steps_for(name, w):
    """One for each coordinate, where the prox can take that."""
    return jnp.asarray(0.7) if name == "nuclear_norm" else jnp.exp(normal(*w.shape, seed=3))


def assert_minimal(kinds, trials):
    """No point of a fine grid in the plane beats the prox."""
    rng = np.random.default_rng(0)
    ws, steps = rng.normal(0, 1.2, (trials, 1, 2)), np.exp(rng.normal(0, 1.2, (trials, 1, 2)))
    penalty = sum(kind.make(A) for kind in kinds)
    if "nuclear_norm" in repr(penalty):
        steps = steps[:, :, :1]

    def value(v):
        return sum(kind.formula(A, v) for kind in kinds)

    results, on_plane = np.asarray(jax.vmap(penalty.prox)(ws, steps), np.float64), value(PLANE)
    for w, step, v in zip(ws, steps, results, strict=True):
        least = np.min(summed((PLANE - w) ** 2 / (2 * step)) + on_plane)
        assert summed((v - w) ** 2 / (2 * step)) + value(v) <= least * (1 + 1e-5) + 1e-9


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_the_prox_is_the_brute_force_minimum(name):
    assert_minimal([KINDS[name]], 100)


SUMMANDS = {name: KINDS[name] for name in KINDS.keys() - {"l1", "l2", "top_k_per_leaf"}}


@pytest.mark.slow
@pytest.mark.parametrize("first", ["l2_toward", "weighted_l1", "non_negative"])
def test_these_have_an_exact_prox_beside_the_others(first):
    kinds = SUMMANDS | {"non_negative": NON_NEGATIVE}
    refused = set() if first == "l2_toward" else {"nuclear_norm", "min_max_norm"}
    for name in kinds.keys() - refused:
        assert_minimal([kinds[name], kinds[first]], 12)
    for name in refused:
        with pytest.raises(ValueError, match="no exact prox"):
            (kinds[name].make(A) + kinds[first].make(A)).prox(W, 1.0)


def test_every_other_sum_has_a_value_and_refuses_its_prox():
    for a, b in itertools.combinations(SUMMANDS.keys() - {"l2_toward", "weighted_l1"}, 2):
        with pytest.raises(ValueError, match="no exact prox"):
            jaxreg.prox_adam(0.1, KINDS[a].make(A) + KINDS[b].make(A))
    kinds = [PENALTIES[name] for name in ("mcp", "group_lasso", "nuclear_norm")]
    assert_close(sum(k.make(A) for k in kinds).value(W), sum(k.formula(A, W) for k in kinds))


def test_a_sum_is_refused_only_where_its_selections_overlap():
    params = {"a": W, "b": -W}
    first, second = jaxreg.mcp(A, where="a"), jaxreg.l2_ball(A, where="b")
    assert_equal((first + second).prox(params, 1.0), second.prox(first.prox(params, 1.0), 1.0))
    with pytest.raises(ValueError, match="both select 'b'"):
        jaxreg.prox_sgd(0.1, jaxreg.mcp(A, where="*") + second).init(params)


@pytest.mark.parametrize("name", KINDS)
def test_the_value_is_its_formula(name):
    make, formula = KINDS[name]
    for w in W, 3 * W, make(A).prox(3 * W, 1.0):
        assert make(A).value(w) == pytest.approx(formula(A, np.asarray(w, np.float64)), rel=1e-5)
    assert np.isfinite(make(A).value(w))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_vmap_equals_the_loop_and_a_bad_lane_is_nan(name, strict):
    step, numbers = steps_for(name, W), [0.0, 0.3, 1.0]

    def both(a):
        penalty = KINDS[name].make(a)
        return penalty.value(W), penalty.prox(W, step)

    values, proxes = jax.jit(jax.vmap(both))(jnp.array([*numbers, -0.5]))
    for i, number in enumerate(numbers):
        np.testing.assert_allclose(values[i], both(number)[0], rtol=1e-5)
        assert_close(proxes[i], both(number)[1])
    assert np.isnan(values[-1])
    assert np.isnan(proxes[-1]).all()
    with pytest.raises(ValueError, match=r"must be .*-0\.5"):
        KINDS[name].make(-0.5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_the_gradients_of_the_prox_match_finite_differences(name, float64):
    w, weights = normal(4, 2) * jnp.array([[2.0], [1.0], [0.1], [4.0]]), normal(4, 2, seed=1)

    def outcome(t):
        step = steps_for(name, w) * (1 + t[2] * weights[0, 0] + t[2] * steps_for(name, w))
        return jnp.vdot(weights, KINDS[name].make(A + t[0]).prox(w + t[1] * w[::-1], step))

    shifts = jnp.concatenate([jnp.eye(3), -jnp.eye(3)]) * 1e-6
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(outcome)))(shifts)
    assert_close((gradients[0] + gradients[3]) / 2, (values[:3] - values[3:]) / 2e-6, 1e-6, 1e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_zeros_give_finite_values_and_gradients(name):
    def outcome(a, w):
        penalty = KINDS[name].make(a)
        value = 0 if name in CONSTRAINTS or name == "l0" else penalty.value(w)
        return value + penalty.prox(w, 1.0).sum() + penalty.prox(w, steps_for(name, w)).sum()

    both = jax.jit(jax.value_and_grad(outcome, (0, 1)))
    for a, w in itertools.product([0.0, A], [0 * W, W.at[1].set(0)]):
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(both(a, w)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_a_nan_weight_is_never_hidden(name):
    w, penalty = 1e-3 * abs(normal(20_011, 2)).at[1, 1].set(jnp.nan), KINDS[name].make(A)
    assert np.isnan(penalty.value(w))
    assert np.isnan(penalty.prox(w, 1.0)[1, 1])
    assert np.isnan(penalty.prox(w, steps_for(name, w))[1, 1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_data_as_people_hold_it(name, strict):
    penalty, w = KINDS[name].make(A), jnp.round(8 * W) / 4
    expected = penalty.prox(w, 1.0)
    for same in w.tolist(), np.asarray(w, np.float64), pd.DataFrame(np.asarray(w)):
        assert_equal(penalty.prox(same, 1), expected)
    tree = {"narrow": w.astype(jnp.bfloat16), "empty": jnp.zeros((0, 2)), "n": 3, "none": None}
    result = penalty.prox(tree, 1.0)
    assert result["narrow"].dtype == jnp.bfloat16
    assert_close(result["narrow"], expected, 2**-8)
    assert np.isfinite(penalty.value(result))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_sharding_is_kept_and_changes_nothing(name, shard_rows):
    penalty, step = KINDS[name].make(A), steps_for(name, W)
    params = {"a": shard_rows(W), "b": shard_rows(W[::-1] / 2), "c": W + 1}
    steps = {"a": shard_rows(step) if step.ndim else step, "b": 1.0, "c": step}
    result = penalty.prox(params, steps)
    assert result["a"].sharding.is_equivalent_to(params["a"].sharding, 2)
    expected = penalty.prox(*jax.device_get((params, steps)))
    assert_close(result, expected)
    assert penalty.value(result) == pytest.approx(float(penalty.value(expected)), rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(KINDS.keys() - {"l1_ball", "l2_ball", "top_k"}))
def test_leaves_do_not_affect_each_other(name):
    params = [normal(4, 2, seed=i) * (i + 1) for i in range(3)] + [normal(3, 2)]
    penalty, steps = KINDS[name].make(A), [steps_for(name, w) * abs(w[0, 0]) for w in params]
    assert_close(penalty.prox(params, steps), list(map(penalty.prox, params, steps)))


@pytest.mark.parametrize("name", [*CONSTRAINTS, "l0"])
def test_a_gradient_that_would_mislead_is_refused(name):
    with pytest.raises(ValueError, match=r"gradient.*prox_\*"):
        jax.grad(KINDS[name].make(A).value)(W)
    with pytest.raises(ValueError, match=r"gradient.*prox_\*"):
        jaxreg.add_penalty(KINDS[name].make(A))


@pytest.mark.parametrize("name", KINDS)
def test_the_number_may_be_a_schedule(name):
    if name == "box":
        with pytest.raises(ValueError, match="upper must be a number"):
            KINDS[name].make(lambda step: step / 10)
        return
    scheduled = KINDS[name].make(lambda step: step / 10)
    assert_close(scheduled.at(6).prox(W, 1.0), KINDS[name].make(A).prox(W, 1.0))
    with pytest.raises(ValueError, match=r"penalty\.at\(step\)"):
        scheduled.value(W)
