"""skglm, JAXopt and Optax, where they have the same operator."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.support import assert_close, normal

skglm, jaxopt = map(pytest.importorskip, ["skglm", "jaxopt"])
prox, projection = jaxopt.prox, jaxopt.projection

W = 2 * normal(6, 5)
TREE, WEIGHTS = {"a": W, "b": normal(7)}, {"a": abs(normal(6, 5, seed=1)), "b": jnp.arange(7.0)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (jaxreg.l1(0.7, weights=WEIGHTS), lambda x: prox.prox_lasso(x, WEIGHTS, 0.35)),
        (jaxreg.l2(0.7), lambda x: prox.prox_ridge(x, 0.7, 0.5)),
        (jaxreg.elastic_net(1.0, 0.25), lambda x: prox.prox_elastic_net(x, (0.25, 3.0), 0.5)),
        (
            jaxreg.l1(0.7) + jaxreg.non_negative(),
            lambda x: prox.prox_non_negative_lasso(x, 0.7, 0.5),
        ),
        (
            jaxreg.group_lasso(9.0, group_axis=0),
            lambda x: {**x, "a": jax.vmap(lambda row: prox.prox_group_lasso(row, 9.0, 0.5))(W)},
        ),
        (
            jaxreg.box(-0.5, WEIGHTS),
            lambda x: projection.projection_box(x, ({"a": -0.5, "b": -0.5}, WEIGHTS)),
        ),
        (
            jaxreg.unit_norm(group_axis=0),
            lambda x: {**x, "a": jax.vmap(projection.projection_l2_sphere)(W)},
        ),
        (jaxreg.l2_ball(3.0), lambda x: projection.projection_l2_ball(x, 3.0)),
        (jaxreg.l1_ball(9.0), lambda x: optax.projections.projection_l1_ball(x, 9.0)),
    ],
    ids=lambda x: x.terms[0].name if isinstance(x, jaxreg.Penalty) else "",
)
def test_jaxopt_and_optax(ours, theirs):
    assert_close(ours.prox(TREE, 0.5), theirs(TREE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (jaxreg.mcp(0.8), skglm.penalties.MCPenalty(0.8, 3.0)),
        (jaxreg.scad(0.8), skglm.penalties.SCAD(0.8, 3.7)),
    ],
)
def test_skglm(ours, theirs):
    w = np.linspace(-5, 5, 101)
    assert_close(ours.value(w), theirs.value(w))
    for step in 0.3, 1.0, 2.5:
        assert_close(ours.prox(w, step), np.array([theirs.prox_1d(x, step, 0) for x in w]))
