import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxreg._core.keys import stream
from jaxreg.training.batches import Batches, Position


def rows(examples, size, steps):
    batches = Batches(jnp.arange(examples), examples, size, stream(0, "test"))
    start = Position(jnp.int32(0), jnp.int32(0))
    return np.asarray(jax.lax.scan(lambda at, _: batches.take(at)[::-1], start, length=steps)[1])


@pytest.mark.parametrize(("examples", "size"), [(2, 1), (64, 63), (1001, 77)])
def test_every_epoch_is_a_permutation(examples, size):
    epochs = rows(examples, size, examples).reshape(size, examples)
    assert (np.sort(epochs) == np.arange(examples)).all()


def test_all_orders_are_equally_likely():
    _, counts = np.unique(rows(5, 1, 60_000).reshape(-1, 5), axis=0, return_counts=True)
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 0.01


def test_sorted_data_gives_batches_that_vary_like_random_ones():
    batches = rows(100_000, 50, 4000)
    for is_member in (batches < 50_000, batches % 2 == 0):
        assert is_member.sum(axis=1).var() == pytest.approx(50 / 4, rel=0.07)
