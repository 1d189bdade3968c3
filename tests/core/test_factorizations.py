import re

import jax
import jax.numpy as jnp
import pytest

import jaxreg
from jaxreg._core.factorizations import svd
from tests.support import assert_close, normal

STACK = normal(3, 7, 5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxreg.nuclear_norm(0.1).prox(x, 1.0),
        jax.grad(lambda x: jaxreg.nuclear_norm(0.1).value(x)),
        lambda x: jaxreg.linear.lasso(x, x[:, 0], x[0, 0] ** 2).coef,
        lambda x: jaxreg.theory.overfitting(12, x[0, 0] ** 2, 3, key=0, repeats=4).mean,
    ],
)
def test_lapack_never_gets_a_batch(function, on_cpu):
    program = jax.jit(jax.vmap(function)).lower(STACK).as_text()
    operands = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]+)xf32>", program)
    assert operands
    assert all(shape.count("x") == 1 for shape in operands)


def test_values_and_gradients_are_those_of_jax():
    def through(function):
        return jax.vmap(jax.value_and_grad(lambda x: jnp.sum(function(x)[1] ** 3)))(STACK)

    assert_close(through(svd), through(lambda x: jnp.linalg.svd(x, full_matrices=False)))
