"""Every transform, as a function of `where` and of its numbers, the first being its strength."""

import functools

import jax
import optax

import jaxreg
from tests.support import init_mlp, mlp, normal, squared_loss

PARAMS, X, Y = init_mlp(4, 6, 2), normal(8, 4), normal(8, 2)


def warming_up(a):
    return lambda step: a * (1 + step / 4)


def soft_sign(leaf):
    return jaxreg.Move(leaf.gradient, {}, abs(leaf.gradient) + 0.5)


MODEL_FREE = {
    "add_penalty": lambda where, a=0.1, ratio=0.5: jaxreg.add_penalty(
        jaxreg.elastic_net(warming_up(a), ratio, where=where)
    ),
    "add_gradient_noise": lambda where, a=0.1, decay=0.5: jaxreg.add_gradient_noise(
        a, key=0, decay=decay, where=where
    ),
    "prox_sgd": lambda where, a=0.3, rate=0.1, momentum=0.5, decay=0.1: jaxreg.prox_sgd(
        rate, jaxreg.scad(a, where=where), momentum=momentum, nesterov=True, weight_decay=decay
    ),
    "prox_adam": lambda where, a=0.3, rate=0.1, b1=0.8, b2=0.7, eps=0.01: jaxreg.prox_adam(
        rate, jaxreg.group_lasso(warming_up(a), group_axis=-1, where=where), b1=b1, b2=b2, eps=eps
    ),
    "prox_rmsprop": lambda where, a=0.1, rate=0.05, decay=0.8, eps=0.01: jaxreg.prox_rmsprop(
        rate, jaxreg.l1(a, where=where), decay=decay, eps=eps
    ),
    "prox_adagrad": lambda where, a=2.0, rate=0.1, first=0.2, eps=0.01: jaxreg.prox_adagrad(
        rate, jaxreg.l1_ball(a, where=where), initial_accumulator_value=first, eps=eps
    ),
    "proximal": lambda where, a=0.1, rate=0.1: jaxreg.proximal(
        jaxreg.Method("proximal", {}, soft_sign), rate, jaxreg.l2(a, where=where)
    ),
    "project": lambda where, a=0.5, rate=0.7: jaxreg.project(
        jaxreg.max_norm(warming_up(a), group_axis=-1, where=where), rate=rate
    ),
}
WITH_MODEL = {
    "add_jacobian_penalty": lambda where, a=0.1, model=mlp: jaxreg.add_jacobian_penalty(
        model, a, where=where
    ),
    "add_gauss_newton_penalty": lambda where, a=0.1, model=mlp: jaxreg.add_gauss_newton_penalty(
        model, a, loss=optax.l2_loss, where=where, probes=1, key=0
    ),
    "add_loss_gradient_penalty": lambda where, a=0.01, model=mlp: jaxreg.add_loss_gradient_penalty(
        model, a, where=where
    ),
    "add_input_jacobian_penalty": lambda where, a=0.1, model=mlp: jaxreg.add_input_jacobian_penalty(
        model, a
    ),
}
LINKS = MODEL_FREE | WITH_MODEL


def numbers_of(name):
    return [x for x in LINKS[name].__defaults__ if isinstance(x, float)]


def as_optimizer(name, link):
    if name.startswith("add_"):
        return optax.chain(link, optax.sgd(0.1))
    return optax.chain(optax.sgd(0.1), link) if name == "project" else link


@functools.cache
def build(name):
    return as_optimizer(name, LINKS[name](jaxreg.weights))


@functools.partial(jax.jit, static_argnums=0)
def step(optimizer, params, state, x=X, y=Y):
    gradients = jax.grad(squared_loss)(params, (x, y))
    updates, state = optimizer.update(gradients, state, params, inputs=x, targets=y)
    return optax.apply_updates(params, updates), state


def advance(optimizer, params=PARAMS, state=None, steps=3, batch=(X, Y)):
    state = optimizer.init(params) if state is None else state
    for _ in range(steps):
        params, state = step(optimizer, params, state, *batch)
    return params, state
