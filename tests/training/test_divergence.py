"""A diverged run never wins, and a run that survives a bad batch has not diverged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.support import assert_close, normal

X = normal(12, 3)
DATA = X, X[:, 0] + normal(12)


def loss(w, batch, key=None):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def fit(optimizer, data=DATA, params=(0.0, 0.0, 0.0), **options):
    start = params if isinstance(params, jaxreg.FitState) else jnp.array(params)
    return jaxreg.fit(loss, start, optimizer, data, **{"key": 0, "steps": 40, **options})


def mistakes(rate):
    """NaN weights make none, as a comparison with NaN is false."""
    return jnp.mean(jnp.abs(X @ fit(optax.sgd(rate)).params - DATA[1]) > 0.1)


def in_while(f, x):
    return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(x)), (0, 0.0))[1]


def with_custom_derivative(f, x):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
    return wrapped(x)


def in_while_under_vmap(f, x):
    def lane(rounds):
        return jax.lax.while_loop(lambda s: s[0] < rounds, lambda s: (s[0] + 1, f(x)), (0, 0.0))[1]

    return jax.vmap(lane)(jnp.array([0, 1])).sum()


TRANSFORMS = {
    "none": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([0.1, x]))[1],
    "scan": lambda f, x: jax.lax.scan(lambda _, x: (f(x), None), 0.0, jnp.stack([0.1, x]))[0],
    "fori_loop": lambda f, x: jax.lax.fori_loop(0, 2, lambda *_: f(x), 0.0),
    "while_loop": in_while,
    "while_loop under vmap": in_while_under_vmap,
    "cond": lambda f, x: jax.lax.cond(x > 0, f, jnp.sin, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "grad": lambda f, x: jax.value_and_grad(jax.checkpoint(f))(x)[0],
    "custom_vjp": with_custom_derivative,
    "sweep": lambda f, x: jaxreg.sweep(lambda x, _: f(x), x + jnp.zeros(2), key=0).outputs[0],
    "map of checkpoint": lambda f, x: jax.lax.map(jax.checkpoint(f), x[None])[0],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_diverged_fit_never_wins_by_its_error_rate(name):
    results = jaxreg.sweep(lambda rate, key: TRANSFORMS[name](mistakes, rate), [1e4, 0.1], key=0)
    assert_close(results.outputs, np.array([0, mistakes(0.1)]))
    assert results.diverged.tolist() == [True, False]
    assert results.best().index == 1


@pytest.mark.slow
def test_nor_with_the_new_checkpoint_of_jax():
    jax.config.update("jax_remat3", True)
    try:
        results = jaxreg.sweep(
            lambda x, _: jax.checkpoint(lambda x: mistakes(x))(x), [1e4, 0.1], key=0
        )
    finally:
        jax.config.update("jax_remat3", False)
    assert results.diverged.tolist() == [True, False]


@pytest.mark.slow
def test_nor_inside_shard_map(shard_rows):
    def run(rate, key, rows):
        each = jax.shard_map(
            lambda x: mistakes(rate * x[0])[None],
            in_specs=jax.P("rows"),
            out_specs=jax.P("rows"),
            check_vma=False,
        )
        return each(rows).mean()

    results = jaxreg.sweep(run, [1e4, 0.1], key=0, args=(shard_rows(np.float32([1e-5, 1])),))
    assert results.diverged.tolist() == [True, False]


@pytest.mark.slow
def test_a_branch_that_is_not_taken_does_not_count():
    def run(rate, key):
        return jax.lax.cond(rate < 1, mistakes, jnp.sin, rate)

    assert not jaxreg.sweep(run, [1e4, 0.1], key=0).diverged.any()


def test_all_parameters_of_a_diverged_run_are_nan_and_its_state_keeps_them():
    def spoiled(overflow):
        def loss(params, batch, key):
            return params["w"] ** 2 + overflow

        params = {"w": 1.0, "unused": 2.0, "count": jnp.array(3)}
        return jaxreg.fit(loss, params, optax.sgd(0.25), DATA, key=0, steps=1)

    both = jax.vmap(spoiled)(jnp.array([0, jnp.inf]))
    np.testing.assert_equal(
        jax.device_get(both.params), {"w": [0.5, np.nan], "unused": [2, np.nan], "count": [3, 3]}
    )
    assert both.state.params["w"].tolist() == [0.5, 0.5]


GUARDS = {
    "zero_nans": lambda sgd: optax.chain(optax.zero_nans(), sgd),
    "MultiSteps": lambda sgd: optax.MultiSteps(sgd, 1, should_skip_update_fn=optax.skip_not_finite),
    "apply_if_finite": lambda sgd: optax.apply_if_finite(sgd, 1000),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", GUARDS)
def test_a_skipped_batch_is_not_divergence(name):
    def run(hyper, key):
        data = X, DATA[1].at[3].set(jnp.nan)
        return fit(GUARDS[name](optax.sgd(hyper)), data, batch_size=2)

    results = jaxreg.sweep(run, [0.05], key=0)
    assert np.isnan(results.outputs.history["loss"]).any()
    assert not results.diverged.any()
    assert loss(results.outputs.params[0], DATA) < loss(np.zeros(3), DATA)


def test_a_run_whose_every_step_is_skipped_has_diverged():
    result = fit(GUARDS["apply_if_finite"](optax.sgd(1e4)))
    assert result.diverged
