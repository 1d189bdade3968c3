"""Weight noise for each example refuses a loss that is another function on one row."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxreg
from tests.support import assert_close, normal

W, BATCH = normal(3, 4), (normal(6, 3), jnp.arange(1.0, 7))


def noisy(loss, variance=0.1):
    return jaxreg.with_weight_noise(loss, variance, per_example=True)(W, BATCH, 0)


def batch_norm(w, batch, key):
    layer = nn.BatchNorm(False, use_bias=False, use_scale=False)
    return layer.init_with_output(key, batch[0] @ w)[0].max(1).mean()


def contrastive(w, batch, key):
    return jax.nn.logsumexp((batch[0] @ w) @ (batch[0] @ w).T, axis=1).mean()


@pytest.mark.parametrize("loss", [batch_norm, contrastive])
def test_a_loss_that_mixes_examples_is_refused(loss):
    with pytest.raises(ValueError, match="mixes examples"):
        noisy(loss)


def test_layer_norm_and_weights_that_sum_to_one_are_not_mixing():
    def loss(w, batch, key):
        return jax.nn.standardize(batch[0] @ w).max(1) @ (batch[1] / batch[1].sum())

    assert_close(noisy(loss, 0.0), loss(W, BATCH, None))
