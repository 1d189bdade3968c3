"""An NVIDIA GPU draws other numbers than a CPU does, with the same guarantees."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxreg
from tests.support import assert_close, assert_equal, assert_independent

pytestmark = pytest.mark.usefixtures("gpu_code")
ZEROS = {"a": jnp.zeros(40_000), "b": jnp.zeros(40_000)}


def test_noise_is_normal_and_independent_between_seeds_steps_and_leaves():
    draws = []
    for seed in 1, 2:
        link = jaxreg.add_gradient_noise(1.0, key=seed)
        state = link.init(ZEROS)
        for _ in range(2):
            noise, state = link.update(ZEROS, state)
            draws += noise.values()
    assert_independent(*draws)
    assert stats.kstest(np.concatenate(draws), "norm").pvalue > 0.01


def test_dropout_drops_its_rate():
    dropped = int(jnp.sum(jaxreg.dropout(0, ZEROS["a"] + 1, 0.3) == 0))
    assert stats.binomtest(dropped, 40_000, 0.3).pvalue > 0.01


def test_a_leafs_noise_depends_on_neither_other_leaves_nor_sharding(shard_rows):
    alone = jaxreg.perturb(0, {"b": np.zeros(40_000, np.float32)}, 1.0)["b"]
    assert_equal(jaxreg.perturb(0, jax.tree.map(shard_rows, ZEROS), 1.0)["b"], alone)


def test_noise_in_float64(float64):
    noise = jaxreg.perturb(0, {"many": jnp.zeros(20_001), "one": jnp.zeros(())}, 1.0)
    assert stats.kstest(noise["many"], "norm").pvalue > 0.01
    assert noise["one"] != noise["one"].astype(np.float32)


def test_a_stored_state_goes_on_with_the_same_noise():
    """Users have stored such states. A change here needs a migration, not a new expectation."""
    link, w = jaxreg.add_gradient_noise(1.0, key=0), {"w": jnp.zeros(2)}
    state = link.init(w)._replace(count=np.int32(2), key_data=np.uint32([1, 2, 3, 4]))
    path = np.frombuffer(hashlib.blake2b(b"('w',)", digest_size=16).digest(), "<u4")
    stream = jax.random.wrap_key_data(np.uint32([1, 2, 3, 4 ^ 3]) ^ path, impl="threefry4x32")
    key = jax.random.wrap_key_data(jax.random.bits(stream, (2,), np.uint32), impl="philox4x32")
    assert_close(link.update(w, state)[0], jax.random.normal(key, (2,)))
