import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg

NAN, INF = np.nan, np.inf


def follow(metrics, patience, mode="min"):
    stopper = jaxreg.early_stopping(patience, mode=mode)
    state = stopper.init({"w": jnp.array(-1.0)})
    for index, metric in enumerate(metrics):
        state = stopper.update(state, metric, {"w": jnp.array(float(index))})
    return state


@pytest.mark.parametrize(
    ("metrics", "patience", "mode", "best", "stops"),
    [
        ([NAN, 1, 0.5, 0.25], 1, "min", 3, False),
        ([3, 1, 2], 5, "min", 1, False),
        ([3, 1, 1, 1], 2, "min", 1, True),
        ([3, 1, 2, 0], 2, "min", 3, False),
        ([3, 1, 2, 2, 0], 2, "min", 1, True),
        ([1, -INF, NAN], 2, "min", 0, True),
        ([1, 3, 2], 1, "max", 1, True),
        ([3, 2, 1], 0, "min", 2, False),
    ],
)
def test_the_best_and_the_stop(metrics, patience, mode, best, stops):
    state = follow(metrics, patience, mode)
    assert (state.best_step, state.best_params["w"]) == (best, best)
    assert (state.best_metric, state.should_stop) == (metrics[best], stops)


def test_without_a_finite_metric_there_is_no_best():
    state = follow([NAN] * 3, 2)
    assert (state.has_best, state.best_step, state.should_stop) == (False, -1, True)
    assert np.isnan(state.best_metric)


def test_patience_can_be_swept():
    states = jax.vmap(lambda patience: follow([3, 4, 1], patience))(jnp.array([1, 2, -1]))
    np.testing.assert_array_equal(states.best_metric, [3, 1, NAN])


def test_the_best_survives_donation_of_the_parameters():
    params = jnp.ones(3)
    state = jaxreg.early_stopping(1).init(params)
    jax.jit(lambda w: w + 1, donate_argnums=0)(params)
    assert state.best_params.tolist() == [1, 1, 1]


def test_bad_arguments():
    with pytest.raises(ValueError, match="mode must be"):
        jaxreg.early_stopping(1, mode="minimum")
    with pytest.raises(ValueError, match="metric must be a scalar"):
        follow([jnp.ones(2)], 1)
