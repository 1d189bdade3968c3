import gc
import types
import weakref

import jax
import jax.numpy as jnp

from jaxreg._core.compiled import compiled, sparingly_jitted

SCALE = 1.0


@compiled
def call(function, x):
    return function(x)


def test_a_repeated_call_is_not_traced_again():
    traces = []

    def function(x):
        traces.append(None)
        return x + 1

    assert [int(call(function, jnp.array(i))) for i in range(3)] == [1, 2, 3]
    assert len(traces) == 1


def scaled(x):
    return SCALE * x


def test_rebound_globals_and_closures_are_seen(monkeypatch):
    settings, offset = {"power": 1}, jnp.array(0.0)

    def function(x):
        return scaled(x) ** settings["power"] + offset

    two = jnp.array(2.0)
    assert call(function, two) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert call(function, two) == 6
    settings["power"] = 2
    assert call(function, two) == 36
    offset = jnp.array(1.0)
    assert call(function, two) == 37


class Scaler:
    def __init__(self):
        self.factor = 1.0

    def apply(self, x):
        return self.factor * x


def test_changed_attributes_are_seen():
    config, scaler = types.SimpleNamespace(loss=types.SimpleNamespace(factor=1.0)), Scaler()

    def function(x):
        return config.loss.factor * x

    for factor in (1.0, 3.0):
        config.loss.factor = scaler.factor = factor
        assert call(function, jnp.array(2.0)) == call(scaler.apply, jnp.array(2.0)) == 2 * factor


def test_what_a_dead_function_held_is_released():
    def run():
        data = jnp.ones(3)
        call(lambda x: x + data, jnp.ones(3))
        return weakref.ref(data)

    held = run()
    gc.collect()
    assert held() is None


def test_closures_over_tracers_do_not_leak():
    with jax.checking_leaks():
        result = jax.vmap(lambda a: call(lambda x: a * x, jnp.array(2.0)))(jnp.arange(3.0))
    assert result.tolist() == [0, 2, 4]


def test_a_large_program_is_kept_for_the_latest_shapes_only():
    traced = []

    @sparingly_jitted
    def total(x):
        traced.append(len(x))
        return x.sum()

    for size in [1, 1, *range(2, 14), 13, 1]:
        assert total(jnp.ones(size)) == size
    assert traced == [*range(1, 14), 1]
