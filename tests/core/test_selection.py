import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg

PARAMS = {
    "body": {"kernel": jnp.ones((3, 4)), "bias": jnp.ones(4)},
    "head": {"kernel": jnp.ones((4, 2)), "bias": jnp.ones(2)},
    "step": jnp.array(7),
    "absent": None,
}


def selected(tree, where):
    flags = jax.tree.leaves_with_path(jaxreg.select(tree, where))
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, on in flags if on]
    return {path.removesuffix("/value") for path in paths}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, {"body/kernel", "body/bias", "head/kernel", "head/bias"}),
        (jaxreg.weights, {"body/kernel", "head/kernel"}),
        ("*/bias", {"body/bias", "head/bias"}),
        (["head/*", "body/bias"], {"head/kernel", "head/bias", "body/bias"}),
        (lambda path, leaf: path.startswith("body") and leaf.ndim == 2, {"body/kernel"}),
        ({"body": False, "head": True}, {"head/kernel", "head/bias"}),
        ({"body": {"kernel": np.True_, "bias": None}, "head": False}, {"body/kernel"}),
    ],
)
def test_each_form_of_where(where, expected):
    assert selected(PARAMS, where) == expected


@pytest.mark.parametrize("where", ["kernel", "step", [], False, lambda path, leaf: False])
def test_an_empty_selection_lists_the_paths(where):
    with pytest.raises(ValueError, match=r"selects no leaf.*'body/kernel' \(3, 4\)"):
        jaxreg.select(PARAMS, where)


@pytest.mark.parametrize(
    ("tree", "where", "message"),
    [
        (PARAMS, {"body": True, "haed": True}, "no entry for 'head/bias'"),
        (PARAMS, {"body": jnp.ones(4, bool)}, "where must be"),
        (PARAMS, 3, "where must be"),
        (jnp.arange(3), None, "no floating-point leaf"),
        ({"w": jnp.ones(2, complex)}, None, "'w' is complex"),
    ],
)
def test_bad_selections_name_their_cause(tree, where, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.select(tree, where)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"kernel": (2, 4, 4), "bias": (2, 4), "scale": (2, 4)}, {"kernel"}),
        ({"w": (2, 4, 4), "b": (2, 4), "w_out": (4, 1), "b_out": (1, 1)}, {"w", "w_out"}),
        ({"w": (5,), "b": ()}, {"w"}),
        ({"weight": (5,), "bias": ()}, {"weight"}),
        ({"w_mean": (3, 2), "running_mean": (2, 3)}, {"w_mean"}),
        ({"W1": (3, 4), "b1": (1, 4), "embedding": (9, 4)}, {"W1", "embedding"}),
        ({"lora_a": (4, 1), "lora_b": (1, 4)}, {"lora_a", "lora_b"}),
        ({"a": (3, 4), "b": (4, 5)}, {"a", "b"}),
        ({"ln_1": {"weight": (2, 4)}, "fc": {"weight": (2, 4, 4), "bias": (2, 4)}}, {"fc/weight"}),
        ({"final": {"weight": (2, 4), "bias": (2, 4)}, "table": (9, 4)}, {"table"}),
        ([[(2, 3, 4), (2, 4)], [(4, 1), (1,)]], {"0/0", "1/0"}),
        ([(3, 4), (4, 2)], {"0", "1"}),
    ],
)
def test_weights_in_plain_trees(shapes, expected):
    tree = jax.tree.map(np.ones, shapes, is_leaf=lambda node: isinstance(node, tuple))
    assert selected(tree, jaxreg.weights) == expected


class Block(eqx.Module):
    first: eqx.nn.Conv2d
    second: eqx.nn.RMSNorm
    third: eqx.nn.Linear
    fourth: eqx.nn.Dropout

    def __init__(self, key):
        self.first = eqx.nn.Conv2d(2, 4, 3, key=key)
        self.second = eqx.nn.RMSNorm(4, use_bias=False)
        self.third = eqx.nn.Linear(4, 4, key=key)
        self.fourth = eqx.nn.Dropout(0.5)


def test_weights_in_equinox_layers_stacked_or_not():
    keys = jax.random.split(jax.random.key(0), 2)
    for model in (Block(keys[0]), eqx.filter_vmap(Block)(keys)):
        assert selected(model, jaxreg.weights) == {"first/weight", "third/weight"}
        assert "fourth/p" not in selected(model, None)


def test_an_equinox_tree_of_bools_is_not_called():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    where = eqx.tree_at(lambda m: m.layers[1].bias, jax.tree.map(lambda _: False, model), True)
    assert callable(where)
    for tree in (model, eqx.filter(model, eqx.is_array)):
        assert selected(tree, where) == {"layers/1/bias"}


def test_running_statistics_are_never_selected():
    layers = [nn.MultiHeadAttention(2), nn.BatchNorm(use_running_average=True)]
    variables = nn.Sequential(layers).init(jax.random.key(0), jnp.ones((1, 3, 4)))
    assert all(path.startswith("params/") for path in selected(variables, "*"))
    kernels = {f"params/layers_0/{name}/kernel" for name in ("query", "key", "value", "out")}
    assert selected(variables, jaxreg.weights) == kernels
    assert selected(nnx.state(nnx.BatchNorm(3, rngs=nnx.Rngs(0))), None) == {"scale", "bias"}


def test_select_makes_an_optax_mask():
    params = PARAMS["body"]
    decay = optax.add_decayed_weights(0.5, mask=jaxreg.select(params, jaxreg.weights))
    updates, _ = decay.update(optax.tree.zeros_like(params), decay.init(params), params)
    assert (updates["kernel"] == 0.5).all()
    assert (updates["bias"] == 0).all()
