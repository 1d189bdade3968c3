"""What holds on seeded random trees and gradients."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.support import assert_close, assert_equal
from tests.transforms.links import LINKS, PARAMS, advance, as_optimizer, build

STEPS = 12
PAIRS = {
    "sgd": (jaxreg.prox_sgd, optax.sgd, {"momentum": 0.8, "nesterov": True}),
    "adagrad": (jaxreg.prox_adagrad, optax.adagrad, {}),
    "rmsprop": (jaxreg.prox_rmsprop, optax.rmsprop, {}),
    "nadam": (jaxreg.prox_adam, optax.adam, {"nesterov": True}),
    "adam": (jaxreg.prox_adam, optax.adam, {}),
}
SWITCHED_OFF = {
    "group_lasso": jaxreg.group_lasso(0.0, group_axis=0),
    "nuclear_norm": jaxreg.nuclear_norm(0.0),
    "scad": jaxreg.scad(0.0),
    "l0": jaxreg.l0(0.0),
    "max_norm": jaxreg.max_norm(np.inf, group_axis=0),
    "l1_ball": jaxreg.l1_ball(np.inf),
    "top_k": jaxreg.top_k(fraction=1.0),
    "elastic_net": jaxreg.elastic_net(0.0, 0.5),
}


def random_problem(seed):
    """Weights, and gradients for each step that are sparse and of any size. One leaf has none."""
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.integers(2, 6, rank)) for rank in (2, 2, 1, 0)]
    params = {str(i): jnp.float32(rng.normal(size=shape)) for i, shape in enumerate(shapes)}

    def draw(w):
        shape = STEPS, *w.shape
        sizes = 10 ** rng.uniform(-12, 1, w.shape) * (rng.random(shape) < 0.7)
        return jnp.float32(sizes * rng.normal(size=shape))

    gradients = jax.tree.map(draw, params)
    return params, gradients | {"1": 0 * gradients["1"]}


def history(optimizer, params, gradients):
    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (params, optimizer.init(params)), gradients)[1]


CASES = [*(("adam", kind) for kind in SWITCHED_OFF), *((name, "elastic_net") for name in PAIRS)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("seed", "case"), list(enumerate(CASES)), ids=str)
def test_strength_zero_is_the_plain_optimizer(seed, case):
    (ours, peer, options), problem = PAIRS[case[0]], random_problem(seed)
    found = history(ours(0.1, SWITCHED_OFF[case[1]], **options), *problem)
    assert_close(found, history(peer(0.1, **options), *problem))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in LINKS if name.startswith("add_")][::-1])
def test_a_link_of_strength_zero_changes_nothing(name):
    link = as_optimizer(name, LINKS[name](jaxreg.weights, 0.0))
    assert_close(advance(link)[0], advance(optax.sgd(0.1))[0], 1e-6)


def test_projecting_on_no_constraint_changes_nothing():
    problem, link = random_problem(0), jaxreg.project(jaxreg.top_k(fraction=1.0))
    found = history(optax.chain(optax.sgd(0.1), link), *problem)
    assert_close(found, history(optax.sgd(0.1), *problem), 1e-6)


STARTING = {
    "top_k": jaxreg.prox_adam(0.1, jaxreg.top_k(12)),
    "max_norm": jaxreg.prox_adam(0.1, jaxreg.max_norm(0.5, group_axis=-1)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*STARTING, *sorted(LINKS, key="prox_adam".__eq__)])
def test_a_run_that_is_cut_anywhere_is_the_whole_run(name):
    optimizer = STARTING[name] if name in STARTING else build(name)
    blank, whole = (PARAMS, optimizer.init(PARAMS)), advance(optimizer, steps=6)
    for cut in range(7):
        saved = flax.serialization.to_bytes(advance(optimizer, steps=cut))
        restored = jax.tree.map(jnp.asarray, flax.serialization.from_bytes(blank, saved))
        assert_equal(advance(optimizer, *restored, steps=6 - cut), whole)
