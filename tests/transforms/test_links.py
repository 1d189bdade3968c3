"""What the `add_*` links compute, and every transform inside other people's wrappers."""

import hashlib

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxreg
from tests.support import assert_close, assert_equal, brute_force_norms, init_mlp, mlp, normal

PARAMS, X, Y = init_mlp(4, 5, 2), normal(6, 4), normal(6, 2)
FACTORIES = {
    "add_penalty": lambda a, where: jaxreg.add_penalty(jaxreg.l1(a, where=where)),
    "add_gradient_noise": lambda a, where: jaxreg.add_gradient_noise(a, key=0, where=where),
    "prox_sgd": lambda a, where: jaxreg.prox_sgd(0.1, jaxreg.l1(a, where=where), momentum=0.5),
    "prox_adam": lambda a, where: jaxreg.prox_adam(0.1, jaxreg.l1(a, where=where)),
    "add_jacobian_penalty": lambda a, where: jaxreg.add_jacobian_penalty(mlp, a, where=where),
    "add_gauss_newton_penalty": lambda a, where: jaxreg.add_gauss_newton_penalty(
        mlp, a, loss=optax.l2_loss, where=where, probes=1, key=0
    ),
}
MODEL_FREE = list(FACTORIES)[:-2]


def advance(transform, params=PARAMS, state=None, steps=3):
    @jax.jit
    def step(params, state):
        updates, state = transform.update(params, state, params, inputs=X, targets=Y)
        return optax.apply_updates(params, updates), state

    state = transform.init(params) if state is None else state
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


@pytest.mark.parametrize(
    ("link", "penalty"),
    [
        (jaxreg.add_penalty(jaxreg.l2(0.3)), lambda p: 0.15 * optax.tree.vdot(p, p)),
        (
            jaxreg.add_jacobian_penalty(mlp, 0.3),
            lambda p: 0.3 * brute_force_norms(mlp, p, X).mean(),
        ),
        (
            jaxreg.add_gauss_newton_penalty(mlp, 0.3, loss=optax.l2_loss),
            lambda p: 0.15 * brute_force_norms(mlp, p, X).mean(),
        ),
        (
            jaxreg.add_input_jacobian_penalty(mlp, 0.3),
            lambda p: 0.3 * brute_force_norms(lambda x, p: mlp(p, x), X, p).mean(),
        ),
        (
            jaxreg.add_loss_gradient_penalty(mlp, 0.3),
            lambda p: (
                0.3 * brute_force_norms(lambda p, x: ((mlp(p, x) - Y) ** 2).sum(1), p, X).mean()
            ),
        ),
    ],
)
def test_a_link_adds_the_gradient_of_its_penalty(link, penalty, strict):
    updates, _ = link.update(PARAMS, link.init(PARAMS), PARAMS, inputs=X, targets=Y)
    assert_close(updates, optax.tree.add(PARAMS, jax.grad(penalty)(PARAMS)))


def test_the_jacobian_gradient_reaches_unselected_leaves():
    link, zeros = jaxreg.add_jacobian_penalty(mlp, 1.0, where="0/*"), optax.tree.zeros_like(PARAMS)
    updates, _ = link.update(zeros, link.init(PARAMS), PARAMS, inputs=X)
    assert (updates[1]["kernel"] != 0).all()


def test_a_link_draws_new_probes_at_each_step_and_they_average_out():
    link, zeros = (
        jaxreg.add_jacobian_penalty(mlp, 1.0, probes=1, key=0),
        optax.tree.zeros_like(PARAMS),
    )

    def step(state, _):
        updates, state = link.update(zeros, state, PARAMS, inputs=X)
        return state, updates[0]["kernel"]

    _, draws = jax.lax.scan(step, link.init(PARAMS), length=2000)
    exact = jax.grad(lambda p: brute_force_norms(mlp, p, X).mean())(PARAMS)[0]["kernel"]
    errors = draws.std(axis=0) / 2000**0.5
    assert (jnp.abs(draws.mean(axis=0) - exact) < 4.5 * errors).all()
    assert errors.max() < 0.05 * jnp.abs(exact).max()


def test_fit_hands_the_targets_to_a_link():
    def loss(params, batch, key=None):
        return jnp.mean((mlp(params, batch[0]) - batch[1]) ** 2)

    def penalized(params, batch, key):
        return loss(params, batch) + jaxreg.loss_gradient_penalty(mlp, params, *batch, 0.01)

    linked = optax.chain(jaxreg.add_loss_gradient_penalty(mlp, 0.01), optax.sgd(0.1))
    results = (
        jaxreg.fit(function, PARAMS, optimizer, (X, Y), key=0, steps=5, batch_size=4).params
        for function, optimizer in [(loss, linked), (penalized, optax.sgd(0.1))]
    )
    assert_close(*results)


def test_gradient_noise_has_the_scheduled_variance():
    optimizer = optax.chain(jaxreg.add_gradient_noise(4.0, key=0, decay=0.55), optax.sgd(0.1))
    zeros = jnp.zeros(100_000)
    state = optimizer.init(zeros)
    for t in (1, 2, 3):
        updates, state = optimizer.update(zeros, state)
        assert updates.std() == pytest.approx(0.2 / t**0.275, rel=0.01)


def test_gradient_noise_is_independent_across_partitions():
    zeros = {"a": jnp.zeros(9), "b": jnp.zeros(9)}
    link = jaxreg.add_gradient_noise(1.0, key=0)
    split = optax.partition({"a": link, "b": link}, {"a": "a", "b": "b"})
    updates, _ = split.update(zeros, split.init(zeros))
    assert (updates["a"] != updates["b"]).all()


@pytest.mark.parametrize("name", FACTORIES)
def test_vmap_and_inject_hyperparams_equal_the_plain_run(name):
    def factory(strength):
        return FACTORIES[name](strength, jaxreg.weights)

    assert isinstance(factory(0.1), optax.GradientTransformationExtraArgs)
    plain = advance(factory(0.1))[0]
    swept = jax.vmap(lambda a: advance(factory(a))[0])(jnp.array([0.0, 0.1]))
    assert_close(jax.tree.map(lambda x: x[1], swept), plain)
    assert_close(advance(optax.inject_hyperparams(factory)(0.1))[0], plain)


def test_inject_hyperparams_on_the_factories_themselves():
    for factory, args, kwargs in [
        (jaxreg.prox_sgd, (0.1, jaxreg.l1(0.1)), {}),
        (jaxreg.add_gradient_noise, (0.1,), {"key": 0, "where": jaxreg.weights}),
    ]:
        injected = optax.inject_hyperparams(factory)(*args, **kwargs)
        assert_close(advance(injected)[0], advance(factory(*args, **kwargs))[0])


@pytest.mark.parametrize("name", FACTORIES)
def test_a_bad_selection_fails_at_init_and_states_map_like_params(name):
    with pytest.raises(ValueError, match="selects no leaf"):
        FACTORIES[name](0.1, "typo").init(PARAMS)
    transform = FACTORIES[name](0.1, jaxreg.weights)
    state = advance(transform)[1]
    assert_equal(optax.tree_map_params(transform, lambda x, _: x, state, PARAMS), state)


@pytest.mark.parametrize("name", MODEL_FREE)
def test_masked_leaves_the_rest_alone(name):
    transform = FACTORIES[name](0.1, None)
    masked = advance(optax.masked(transform, [True, False]))[0]
    assert_close(masked[0], advance(transform)[0][0])
    assert_close(masked[1], advance(optax.chain(optax.identity()))[0][1])


@pytest.mark.parametrize("where", [jaxreg.weights, "kernel", {"kernel": True, "bias": False}])
@pytest.mark.parametrize("name", MODEL_FREE)
def test_nnx_optimizer_sees_the_same_leaves_in_init_and_update(name, where):
    model, transform = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), FACTORIES[name](0.1, where)
    expected = advance(transform, nnx.to_pure_dict(nnx.state(model)), steps=2)[0]
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.state(model))
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)


@pytest.mark.parametrize("name", MODEL_FREE)
def test_equinox_with_the_whole_model_as_params(name):
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    arrays, transform = eqx.filter(model, eqx.is_array), FACTORIES[name](0.1, "*/weight")
    updates, _ = transform.update(arrays, transform.init(arrays), model)
    moved = eqx.filter(eqx.apply_updates(model, updates), eqx.is_array)
    assert_close(moved, advance(transform, arrays, steps=1)[0])


def test_missing_arguments_are_named():
    for name in FACTORIES.keys() - {"add_gradient_noise"}:
        transform = FACTORIES[name](0.1, None)
        with pytest.raises(ValueError, match=rf"{name} needs .* update\(updates, state, params\)"):
            transform.update(PARAMS, transform.init(PARAMS))
    link = jaxreg.add_jacobian_penalty(mlp, 0.1)
    with pytest.raises(ValueError, match="inputs=batch_inputs"):
        link.update(PARAMS, link.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="targets=batch_targets"):
        jaxreg.add_gauss_newton_penalty(mlp, 0.1).update(PARAMS, (), PARAMS, inputs=X)
    with pytest.raises(ValueError, match="pass key="):
        jaxreg.add_jacobian_penalty(mlp, 0.1, probes=1)
    with pytest.raises(ValueError, match="where="):
        optax.masked(link, [True, False]).init(PARAMS)


def noisy_adam(key):
    return optax.chain(
        jaxreg.add_jacobian_penalty(mlp, 0.1, probes=1, key=key),
        jaxreg.add_gradient_noise(0.1, key=key),
        FACTORIES["prox_adam"](0.1, None),
    )


def through_flax(saved, blank, folder):
    return flax.serialization.from_bytes(blank, flax.serialization.to_bytes(saved))


def through_orbax(saved, blank, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", blank)


@pytest.mark.parametrize("store", [through_flax, through_orbax])
@pytest.mark.parametrize("key", [5, jax.random.key(5), jax.random.PRNGKey(5)])
def test_saving_and_restoring_is_bit_exact(key, store, tmp_path):
    optimizer = noisy_adam(key)
    params, state = store(advance(optimizer), (PARAMS, noisy_adam(0).init(PARAMS)), tmp_path)
    assert_equal(advance(optimizer, params, state), advance(noisy_adam(5), steps=6))


def test_a_state_in_format_1_opens_and_goes_on():
    """Users have stored this layout. A change to it needs a migration, not a new expectation."""
    count, w = np.int32(2), {"w": np.array([1.0, -2.0], np.float32)}
    stored = {
        "0": {"count": count, "key_data": np.array([1, 2, 3, 4], np.uint32)},
        "1": {"count": count, "moments": {"mu": w, "nu": {"w": w["w"] ** 2}}},
        "2": {"count": count, "moments": {"trace": w}},
        "3": {"count": count, "key_data": np.array([5, 6, 7, 8], np.uint32)},
    }
    penalty = jaxreg.l1(0.1)
    optimizer = optax.chain(
        jaxreg.add_gradient_noise(1.0, key=0),
        jaxreg.prox_adam(0.1, penalty),
        jaxreg.prox_sgd(0.1, penalty, momentum=0.5),
        jaxreg.add_jacobian_penalty(lambda p, x: x * p["w"], 1.0, probes=1, key=0),
    )
    state = flax.serialization.from_state_dict(optimizer.init(w), stored)
    assert_equal(state, stored)
    assert [link.count for link in optimizer.update(w, state, w, inputs=Y)[1]] == [3] * 4

    path = np.frombuffer(hashlib.blake2b(b"('w',)", digest_size=16).digest(), "<u4")
    key = jax.random.wrap_key_data(np.uint32([1, 2, 3, 4 ^ 3]) ^ path, impl="threefry4x32")
    noisy, _ = jaxreg.add_gradient_noise(1.0, key=0).update(w, state[0])
    assert_close(noisy, w["w"] + jax.random.normal(key, (2,)))
