"""A leaf without entries adds nothing to a penalty, and breaks no constraint."""

import jax
import jax.numpy as jnp
import pytest

import jaxreg
from tests.penalties.kinds import KINDS
from tests.support import assert_equal, normal

EMPTY = [jnp.zeros((0, 2)), jnp.zeros((2, 0))]


@pytest.mark.parametrize("name", KINDS)
def test_a_tree_of_empty_leaves_costs_nothing_and_steps(name):
    penalty = KINDS[name].make(0.5)
    optimizer = jaxreg.prox_adam(0.1, penalty)
    assert penalty.value(EMPTY) == 0
    assert_equal(penalty.prox(EMPTY, 1.0), EMPTY)
    assert_equal(optimizer.update(EMPTY, optimizer.init(EMPTY), EMPTY)[0], EMPTY)


@pytest.mark.parametrize(
    "penalty",
    [
        jaxreg.nuclear_norm(0.5),
        jaxreg.orthogonality(0.5, group_axis=0),
        jaxreg.orthogonality(0.5, group_axis=0, form="cosine"),
    ],
)
def test_empty_leaves_beside_a_matrix_change_nothing(penalty):
    w, both = normal(3, 2), jax.jit(jax.value_and_grad(penalty.value))
    value, gradients = both([w, *EMPTY])
    assert_equal((value, gradients[0]), both(w))
