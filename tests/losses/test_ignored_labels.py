"""A score with ignored labels equals the score of the other rows alone."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import jaxreg
from jaxreg import checks
from tests.support import assert_close, normal

X, STACK = normal(24, 3), normal(4, 3, 5)
COUNTS = np.random.default_rng(0).poisson(1, (4, 24))
LABELS, IS_KEPT = np.arange(24) % 5, np.arange(24) % 3 > 0
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def linear(w, x):
    return x @ w


def ignoring(index):
    options = {"smoothing": 0, "ignore_index": index, "per_example": True}
    return functools.partial(jaxreg.smoothed_cross_entropy, **options)


def hidden(labels, index=-100):
    return np.where(IS_KEPT, labels, index)


def out_of_bag(targets, stack=STACK, x=X, **options):
    return jaxreg.out_of_bag(
        linear, jaxreg.Ensemble(stack, COUNTS, None, None), x, targets, **options
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stack", "labels", "options"),
    [
        (STACK[..., :1], hidden(LABELS % 2), {}),
        (STACK, hidden(LABELS, 255).astype(np.uint8)[:, None], {"ignore_index": 255}),
        (STACK, hidden(LABELS), {"metric": lambda p, y: p.argmax(1) == y}),
        (STACK, hidden(LABELS), {}),
    ],
)
def test_out_of_bag_accuracy(stack, labels, options):
    found = out_of_bag(labels, stack, logits=True, **options)
    chosen = found.predictions.argmax(1) if stack.shape[2] > 1 else found.predictions[:, 0] > 0.5
    assert_close(found.score, (chosen == labels.ravel())[IS_KEPT & found.covered].mean())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("index", "metric"), [(-100, cross_entropy), (-100, ignoring(-100)), (-1, ignoring(-1))]
)
def test_out_of_bag_with_a_loss_as_the_metric(index, metric):
    found = out_of_bag(hidden(LABELS, index), metric=metric)
    losses = -special.log_softmax(found.predictions, 1)[np.arange(24), LABELS]
    assert_close(found.score, losses[IS_KEPT & found.covered].mean())


@pytest.mark.slow
def test_each_token_that_has_a_label_counts_once():
    labels = np.column_stack([LABELS, hidden(LABELS[::-1])])
    found = out_of_bag(labels, x=normal(24, 2, 3), logits=True)
    counted = (labels >= 0) & found.covered[:, None]
    assert_close(found.score, (found.predictions.argmax(2) == labels)[counted].mean())


@pytest.mark.slow
@pytest.mark.parametrize("index", [None, -100])
def test_a_regression_target_of_minus_100_counts_unless_it_is_named(index):
    found = out_of_bag(hidden(LABELS), STACK[..., 0], ignore_index=index)
    counted = found.covered & (IS_KEPT | (index is None))
    assert_close(found.score, ((found.predictions - hidden(LABELS)) ** 2)[counted].mean())


def test_ensemble_errors():
    errors = (special.softmax(X @ STACK, -1) - np.eye(5)[LABELS])[:, IS_KEPT].reshape(4, -1)
    products = errors @ errors.T / IS_KEPT.sum()
    found = jaxreg.ensemble_errors(linear, STACK, X, hidden(LABELS), logits=True)
    assert_close((found.variance, found.expected(4)), (products.diagonal().mean(), products.mean()))
    with pytest.raises(ValueError, match=r"one is -1; .* pass ignore_index="):
        jaxreg.ensemble_errors(linear, STACK, X, hidden(LABELS, -1), logits=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "check"),
    [
        (-100, lambda *data: checks.ensemble(linear, STACK, *data, key=0, logits=True)),
        (
            -100,
            lambda *data: checks.weight_noise(
                linear, STACK[0], *data, 0.01, key=0, loss=cross_entropy
            ),
        ),
        (
            255,
            lambda *data: checks.l2_shrinkage(
                linear, STACK[0], *data, 0.1, key=0, loss=ignoring(255)
            ),
        ),
    ],
)
def test_checks(index, check):
    found, expected = check(X, hidden(LABELS, index)), check(X[IS_KEPT], LABELS[IS_KEPT])
    assert_close(found.predicted, expected.predicted)
    assert_close(found.measured, expected.measured, 1e-3)


def test_a_check_of_more_predictions_than_memory_holds_is_refused():
    def wide(w, x):
        return w * jnp.broadcast_to(x, (len(x), 10**6))

    x = np.ones((1000, 1))
    with pytest.raises(MemoryError, match="1,000 members on 1,000 rows needs about 6 TB"):
        checks.ensemble(wide, np.ones(1000), x, np.zeros(1000, int), key=0, logits=True)
