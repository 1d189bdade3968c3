"""Every public function that computes, as a function of one number in (0, 1) and of arrays.

The survey times these calls. The tests lower them for accelerators, and count their compilations.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from jaxreg import checks, linear, theory

CLASSES = 7


class Inputs(NamedTuple):
    params: dict
    x: jax.Array
    y: jax.Array
    labels: jax.Array
    logits: jax.Array


class Entry(NamedTuple):
    """`call(number, inputs)`, and the name of the least work that it compares with."""

    call: Callable
    floor: str


def inputs_for(rows, features, hidden):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape), jnp.float32)

    params = {
        "w1": normal(features, hidden) / features**0.5,
        "w2": normal(hidden, CLASSES) / hidden,
    }
    labels, x = jnp.asarray(rng.integers(0, CLASSES, rows), jnp.int32), normal(rows, features)
    return Inputs(params, x, x[:, :CLASSES] + normal(rows, CLASSES), labels, normal(rows, hidden))


def model(params, x, key=None):
    return jaxreg.dropout(key, jnp.tanh(x @ params["w1"]), 0.2) @ params["w2"]


def loss(params, batch, key=None):
    return jnp.mean((model(params, batch[0]) - batch[1]) ** 2)


def members(params):
    return jax.tree.map(lambda w: jnp.stack([w, -w, 0.5 * w, 2 * w]), params)


def absolute(w):
    return jnp.abs(w)


def shrunk(w, step):
    return w - jnp.clip(w, -step, step)


def signed(leaf):
    return jaxreg.Move(jnp.sign(leaf.gradient), {})


PENALTIES = {
    **{name: getattr(jaxreg, name) for name in ("l1", "l2", "l0", "mcp", "scad", "nuclear_norm")},
    "elastic_net": lambda a: jaxreg.elastic_net(a, 0.5),
    "group_lasso": lambda a: jaxreg.group_lasso(a, group_axis=-1),
    "sparse_group_lasso": lambda a: jaxreg.sparse_group_lasso(a, 0.5, group_axis=-1),
    "custom_penalty": lambda a: jaxreg.custom_penalty(a, absolute, shrunk, elementwise=True),
    "custom_constraint": lambda a: jaxreg.custom_constraint(absolute, elementwise=True),
    "max_norm": lambda a: jaxreg.max_norm(a, group_axis=-1),
    "min_max_norm": lambda a: jaxreg.min_max_norm(a, 1.0, group_axis=-1),
    "unit_norm": lambda a: jaxreg.unit_norm(group_axis=-1),
    "l1_ball": lambda a: jaxreg.l1_ball(1e3 * a),
    "l2_ball": jaxreg.l2_ball,
    "box": lambda a: jaxreg.box(-a, a),
    "non_negative": lambda a: jaxreg.non_negative(),
    "top_k": lambda a: jaxreg.top_k(fraction=a),
}
ON_WEIGHTS = {
    **{name: lambda a, i, f=f: f(a).prox(i.params, 0.01) for name, f in PENALTIES.items()},
    "orthogonality": lambda a, i: jaxreg.orthogonality(a, group_axis=-1).value(i.params),
    "sparsity": lambda a, i: jaxreg.sparsity(i.params),
    "summary": lambda a, i: jaxreg.summary(i.params).sparsity,
    "perturb": lambda a, i: jaxreg.perturb(0, i.params, a),
    "early_stopping": lambda a, i: (
        (s := jaxreg.early_stopping(3)).update(s.init(i.params), a, i.params).best_params
    ),
}
ON_ACTIVATIONS = {
    "dropout": lambda a, i: jaxreg.dropout(0, i.logits, a),
    "gaussian_dropout": lambda a, i: jaxreg.gaussian_dropout(0, i.logits, a),
    "activation_penalty": lambda a, i: jaxreg.activation_penalty(jaxreg.l1(a), i.logits),
    "kl_sparsity": lambda a, i: jaxreg.kl_sparsity(jax.nn.sigmoid(i.logits), 0.05, a),
    "k_sparse": lambda a, i: jaxreg.k_sparse(i.logits, 3),
    "smoothed_cross_entropy": lambda a, i: jaxreg.smoothed_cross_entropy(i.logits, i.labels, a),
    "label_noise": lambda a, i: jaxreg.label_noise(0, i.labels, a, CLASSES),
    "mixup": lambda a, i: jaxreg.mixup(0, (i.logits, i.labels), a, classes=CLASSES),
}
ON_MODELS = {
    "jacobian_norms": lambda a, i: jaxreg.jacobian_norms(model, i.params, i.x),
    "jacobian_penalty": lambda a, i: jaxreg.jacobian_penalty(model, i.params, i.x, a),
    "input_jacobian_norms": lambda a, i: jaxreg.input_jacobian_norms(model, i.params, i.x),
    "input_jacobian_penalty": lambda a, i: jaxreg.input_jacobian_penalty(model, i.params, i.x, a),
    "gauss_newton_traces": lambda a, i: jaxreg.gauss_newton_traces(model, *i[:3]),
    "gauss_newton_penalty": lambda a, i: jaxreg.gauss_newton_penalty(model, *i[:3], a),
    "loss_gradient_norms": lambda a, i: jaxreg.loss_gradient_norms(model, *i[:3]),
    "loss_gradient_penalty": lambda a, i: jaxreg.loss_gradient_penalty(model, *i[:3], a),
    "with_weight_noise": lambda a, i: jaxreg.with_weight_noise(loss, a)(i.params, i[1:3], 0),
    "with_input_noise": lambda a, i: jaxreg.with_input_noise(loss, a)(i.params, i[1:3], 0),
    "monte_carlo_dropout": lambda a, i: jaxreg.monte_carlo_dropout(model, *i[:2], key=0, samples=4),
    "ensemble_prediction": lambda a, i: jaxreg.ensemble_prediction(model, members(i.params), i.x),
    "ensemble_errors": lambda a, i: jaxreg.ensemble_errors(model, members(i.params), i.x, i.y),
    "fit": lambda a, i: jaxreg.fit(loss, i.params, ADAM, i[1:3], key=0, steps=3).params,
    "bagging": lambda a, i: _bagged(i).params,
    "out_of_bag": lambda a, i: jaxreg.out_of_bag(model, _bagged(i), i.x, i.y).score,
}
LINKS = {
    "add_penalty": lambda a: jaxreg.add_penalty(jaxreg.l2(a)),
    "add_gradient_noise": lambda a: jaxreg.add_gradient_noise(a, key=0),
    **{
        f"add_{name}_penalty": partial(getattr(jaxreg, f"add_{name}_penalty"), model)
        for name in ("jacobian", "input_jacobian", "gauss_newton", "loss_gradient")
    },
}
OPTIMIZERS = {
    **{name: lambda a, f=f: optax.chain(f(a), ADAM) for name, f in LINKS.items()},
    **{
        name: lambda a, name=name: getattr(jaxreg, name)(1e-3, jaxreg.l1(a))
        for name in ("prox_sgd", "prox_adam", "prox_rmsprop", "prox_adagrad")
    },
    **{
        f"prox_adam with {name}": lambda a, name=name: jaxreg.prox_adam(1e-3, PENALTIES[name](a))
        for name in ("group_lasso", "max_norm", "l1_ball", "top_k")
    },
    "proximal": lambda a: jaxreg.proximal(jaxreg.Method("sign", {}, signed), 1e-3, jaxreg.l1(a)),
    "project": lambda a: optax.chain(ADAM, jaxreg.project(PENALTIES["max_norm"](a))),
}
CHECKS = {
    **{
        name: lambda a, i, name=name: getattr(checks, name)(model, *i[:3], a, key=0, samples=32)
        for name in ("weight_noise", "weight_noise_gradient", "input_noise")
    },
    "dropout": lambda a, i: checks.dropout(model, *i[:3], key=0, samples=32),
    "weight_scaling": lambda a, i: checks.weight_scaling(model, *i[:2], key=0, samples=32),
    "label_smoothing": lambda a, i: checks.label_smoothing(model, *i[:2], i.labels, a, key=0),
    "ensemble": lambda a, i: checks.ensemble(model, members(i.params), i.x, i.y, key=0, samples=32),
    "l2_shrinkage": lambda a, i: checks.l2_shrinkage(model, *i[:3], a, **BRIEFLY),
    "early_stopping": lambda a, i: checks.early_stopping(model, *i[:3], a, 5, **BRIEFLY),
}
SOLVERS = {
    **{
        name: lambda a, i, name=name: getattr(linear, name)(i.x, i.y[:, 0], a)
        for name in ("ridge", "ridge_loo", "ridge_budget", "constrained_ridge")
    },
    "lasso": lambda a, i: linear.lasso(i.x, i.y[:, 0], a),
    "constrained_lasso": lambda a, i: linear.constrained_lasso(i.x, i.y[:, 0], a),
    "elastic_net": lambda a, i: linear.elastic_net(i.x, i.y[:, 0], a, 0.5),
    "lasso_cv": lambda a, i: linear.lasso_cv(i.x, i.y[:, 0], a, key=0, folds=3),
    "solve": lambda a, i: linear.solve(i.x, i.y[:, 0] > 0, jaxreg.l1(a), loss="logistic"),
    "sparse_code": lambda a, i: linear.sparse_code(i.x.T, i.y.T, a * len(i.x)),
    "strength_grid": lambda a, i: linear.strength_grid(i.x, i.y, depth=a),
    "degrees_of_freedom": lambda a, i: linear.degrees_of_freedom(i.x, a),
    "strength_for_degrees": lambda a, i: linear.strength_for_degrees(i.x, a),
}
FORMULAS = {
    "l1_solution": lambda a, i: theory.l1_solution(i.x[0] ** 2, i.x[1], a),
    "l2_solution": lambda a, i: theory.l2_solution(i.x[0] ** 2, i.x[1], a),
    "ridge_shrinkage": lambda a, i: theory.ridge_shrinkage(i.x[0] ** 2, a),
    "early_stopping_shrinkage": lambda a, i: theory.early_stopping_shrinkage(i.x[0] ** 2, a, 5),
    "strength_for_steps": lambda a, i: theory.strength_for_steps(5, a),
    "steps_for_strength": lambda a, i: theory.steps_for_strength(a, 0.1),
    "ridge_risk": lambda a, i: theory.ridge_risk(i.x, i.x[0], 1, a),
    "early_stopping_risk": lambda a, i: theory.early_stopping_risk(i.x, i.x[0], 1, a, 5),
    "ensemble_error": lambda a, i: theory.ensemble_error(1, a, 5),
    "overfitting": lambda a, i: theory.overfitting(30, a, 12, key=0, repeats=20),
}
ADAM, BRIEFLY = optax.adam(1e-3), {"key": 0, "directions": 1, "iterations": 20}


def _bagged(i):
    return jaxreg.bagging(loss, i.params, ADAM, i[1:3], key=0, members=2, steps=2)


def stepped(make, a, i):
    """One update, from moments and gradients that XLA cannot see through."""
    optimizer = make(a)
    state = jax.tree.map(lambda x: x + i.labels[0].astype(x.dtype) ** 2, optimizer.init(i.params))
    return optimizer.update(i.params, state, i.params, inputs=i.x, targets=i.y)


FLOORS = {
    "a copy of the weights": lambda a, i: jax.tree.map(lambda w: a * w, i.params),
    "a copy of the activations": lambda a, i: a * i.logits,
    "a gradient": lambda a, i: jax.grad(loss)(i.params, i[1:3]),
    "an AdamW update": partial(stepped, lambda a: optax.adamw(1e-3, weight_decay=a)),
    "XᵀX": lambda a, i: i.x.T @ i.x,
}
CATALOGUE = {
    prefix + name: Entry(call, floor)
    for prefix, calls, floor in [
        ("", ON_WEIGHTS, "a copy of the weights"),
        ("", ON_ACTIVATIONS, "a copy of the activations"),
        ("", ON_MODELS, "a gradient"),
        (
            "",
            {name: partial(stepped, make) for name, make in OPTIMIZERS.items()},
            "an AdamW update",
        ),
        ("checks.", CHECKS, "a gradient"),
        ("linear.", SOLVERS, "XᵀX"),
        ("theory.", FORMULAS, "XᵀX"),
    ]
    for name, call in calls.items()
}
