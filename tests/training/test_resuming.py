"""Cutting a run of `fit` into several calls changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.support import assert_close, assert_equal, init_mlp, normal, squared_loss

DATA = normal(10, 3), normal(10, 1)


def counting(start, steps, metrics, **options):
    """The weight counts the steps, and `metrics` has the metric for each count."""
    return jaxreg.fit(
        lambda w, *_: -w,
        start,
        optax.sgd(1.0),
        DATA,
        key=0,
        steps=steps,
        validation=(metrics, metrics),
        metric_fn=lambda w, batch: batch[0][w.astype(int)],
        **options,
    )


def in_parts(train, lengths, start=0.0):
    for steps in lengths:
        result = train(start, int(steps))
        start = result.state
    return result


def outcome(result):
    return result.params, result.steps, result.best_params, result.best_metric, result.best_step


def by_hand(metrics, steps, every, patience, min_delta):
    best, waited = None, 0
    for step in [*range(every, steps, every), steps]:
        is_better = best is None or metrics[step] + min_delta < metrics[best]
        best, waited = (step, 0) if is_better else (best, waited + 1)
        if waited >= patience:
            break
    return step, step, best, metrics[best], best


@pytest.mark.parametrize(
    ("patience", "expected"), [(3, (60, 60, 40, 0, 40)), (2, (30, 30, 10, 1, 10))]
)
@pytest.mark.parametrize("lengths", [[60], [15, 45], [30, 30]])
def test_the_schedule_and_a_stop_outlast_a_call(lengths, patience, expected):
    metrics = np.float32([1] * 11 + [2] * 29 + [0] * 21)
    result = in_parts(lambda *x: counting(*x, metrics, eval_every=10, patience=patience), lengths)
    assert_equal(outcome(result), expected)
    assert np.isfinite(jax.tree.leaves(result.history)[0]).all() and not result.diverged


@pytest.mark.exhaustive
@pytest.mark.parametrize("code", ["eager", "jit", "gpu_code", "vmap"])
@pytest.mark.parametrize("seed", range(3))
def test_any_cuts_give_what_a_plain_loop_does(seed, code, request):
    if code == "gpu_code":
        request.getfixturevalue(code)
    rng = np.random.default_rng(seed)
    every, steps = int(rng.integers(2, 6)), int(rng.integers(14, 24))
    lengths = np.diff([0, *sorted(rng.integers(0, steps + 1, 2)), steps, *[steps] * (seed == 0)])
    cases = np.float32(rng.normal(size=(30, 40)) - np.linspace(0, 4, 40)), rng.integers(1, 4, 30)

    def train(start, steps, metrics, patience):
        return counting(start, steps, metrics, eval_every=every, patience=patience, min_delta=0.25)

    one_part = jax.jit(train, static_argnums=1) if code == "jit" else train

    def lane(*case):
        return outcome(in_parts(lambda *x: one_part(*x, *case), lengths))

    if code == "vmap":
        found = zip(*jax.vmap(lane)(*cases), strict=True)
    else:
        cases = [x[:8] for x in cases]
        found = map(lane, *cases)
    for actual, metrics, patience in zip(found, *cases, strict=True):
        assert_equal(actual, by_hand(metrics, steps, every, patience, 0.25))


def test_the_history_of_a_later_call_follows_the_schedule():
    metrics = np.arange(40.0)
    first = counting(0.0, 15, metrics, eval_every=10)
    later = counting(first.state, 10, metrics, eval_every=10)
    assert later.history["step"].tolist() == later.history["metric"].tolist() == [20, 25]
    assert later.history["loss"].tolist() == [-step for step in range(15, 25)]


def test_a_stopped_run_goes_on_with_more_patience():
    metrics = np.arange(40.0)
    stopped = counting(0.0, 10, metrics, eval_every=2, patience=1)
    assert stopped.steps == 4
    assert counting(stopped.state, 10, metrics, eval_every=2, patience=3).steps == 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_any_cut_of_a_noisy_minibatch_run(seed):
    optimizer = optax.chain(
        jaxreg.add_gradient_noise(0.01, key=0), jaxreg.prox_adam(0.05, jaxreg.l1(0.01))
    )
    loss = jaxreg.with_weight_noise(squared_loss, 0.01)
    options = {"batch_size": 4, "validation": DATA, "metric_fn": squared_loss, "patience": 2}

    def train(start, steps):
        return jaxreg.fit(loss, start, optimizer, DATA, key=seed, steps=steps, **options)

    cut = np.random.default_rng(seed).integers(1, 20)
    parts, whole = (in_parts(train, x, init_mlp(3, 4, 1)) for x in ([cut, 20 - cut], [20]))
    assert_close((parts.state, outcome(parts)), (whole.state, outcome(whole)))


@pytest.mark.slow
def test_results_of_several_shapes_in_one_sweep_have_their_best():
    def run(hyper, key):
        start = [jnp.zeros(hyper["width"])] * hyper["width"]
        options = {"validation": DATA, "metric_fn": lambda w, _: -w[0][0], "eval_every": 2}
        optimizer, steps = optax.sgd(hyper["rate"]), 1 + 2 * hyper["width"]
        return jaxreg.fit(
            lambda w, *_: -w[0][0], start, optimizer, DATA, key=key, steps=steps, **options
        )

    grid = jaxreg.grid(width=jaxreg.static([1, 2]), rate=[1.0, np.inf])
    outputs = jaxreg.sweep(run, grid, key=0).outputs
    assert outputs.best_metric[::2].tolist() == [-3, -5]
    assert [w[0][0] for w in outputs.best_params[::2]] == [3, 5]
    assert np.isnan(outputs.params[3]).all() and outputs.params[2][0][0] == 5
