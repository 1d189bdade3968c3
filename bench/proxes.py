"""Proxes and projections, on about a million elements in 1, 10 and 500 leaves."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import optax

import jaxreg
from bench.harness import Comparison, eager, jitted
from bench.optimizers import stepping
from bench.problems import assert_same, classification_loss, digits, init_mlp, normal


def _jaxopt():
    with warnings.catch_warnings(action="ignore"):  # It says that it is no longer maintained.
        import jaxopt
    return jaxopt.prox, jaxopt.projection


def trees():
    """The larger trees have matrices of ten different shapes."""
    yield "1 leaf", [normal(1000, 1000)]
    for count, rows, columns in (10, 200, 380), (500, 24, 50):
        shapes = [(rows + i % 10 * rows // 10, columns + (5 - i % 10) * 4) for i in range(count)]
        yield f"{count} leaves", [normal(*shape, seed=i) for i, shape in enumerate(shapes)]


def against(title, make, number, tree, peers):
    """`peers` maps a name to a function of the tree and the number, and a target."""
    ours = jitted("jaxreg", lambda tree, number: make(number).prox(tree, 1.0), tree, number)
    timed = [(jitted(name, f, tree, number), goal) for name, (f, goal) in peers.items()]
    for peer, _ in timed:
        if peer.name != "a scaled copy":
            assert_same(*(_joined(each.call()) for each in (ours, peer)), 1e-3)
    return Comparison(title, ours, timed)


def l1_ball():
    peers = {"optax": (optax.projections.projection_l1_ball, 30)}
    for (size, tree), share in itertools.product(trees(), (0.01, 0.5)):
        radius = share * jaxreg.l1(1).value(tree)
        yield against(
            f"L1 ball of {share:.0%} of the norm, {size}", jaxreg.l1_ball, radius, tree, peers
        )


def top_k():
    for (size, tree), share in itertools.product(trees(), (0.001, 0.1)):
        k = int(share * optax.tree.size(tree))

        def keeping(threshold_of):
            def project(ws, _):
                threshold = threshold_of(jnp.abs(_joined(ws)))
                return [jnp.where(jnp.abs(w) >= threshold, w, 0) for w in ws]

            return project, 5

        peers = {
            "lax.top_k": keeping(lambda x, k=k: jax.lax.top_k(x, k)[0].min()),
            "a sort": keeping(lambda x, k=k: jnp.sort(x, stable=False)[-k]),
        }
        yield against(f"Global top-k, {share:.1%} kept, {size}", jaxreg.top_k, k, tree, peers)


def separable():
    def each(x, tree):
        return [x] * len(tree)

    prox, projection = _jaxopt()
    kinds = {
        "l1": (jaxreg.l1, prox.prox_lasso),
        "l2": (jaxreg.l2, prox.prox_ridge),
        "elastic_net": (
            lambda a: jaxreg.elastic_net(2 * a, 0.5),
            lambda tree, a: prox.prox_elastic_net(tree, (each(a, tree), 1.0)),
        ),
        "box": (
            lambda a: jaxreg.box(-a, a),
            lambda tree, a: projection.projection_box(tree, (each(-a, tree), each(a, tree))),
        ),
        "non_negative": (lambda _: jaxreg.non_negative(), projection.projection_non_negative),
        "mcp": (jaxreg.mcp, None),
        "scad": (jaxreg.scad, None),
        "l0": (jaxreg.l0, None),
    }
    for (name, (make, theirs)), (size, tree) in itertools.product(kinds.items(), trees()):
        peers = {"a scaled copy": (lambda tree, a: optax.tree.scale(a, tree), 1 / 1.5)}
        peers |= {"JAXopt": (theirs, 1)} if theirs else {}
        yield against(f"The prox of {name}, {size}", make, 0.3, tree, peers)


def with_arrays():
    """These read a second array for each leaf, which a scaled copy does not."""
    for size, tree in trees():
        other = [abs(w[::-1]) for w in tree]
        copy = jitted("a scaled copy", optax.tree.scale, 0.3, tree)
        weighted = jitted("JAXopt", _jaxopt()[0].prox_lasso, tree, other, 0.3)
        for name, penalty, peers in [
            ("l1 with weights", jaxreg.l1(0.3, weights=other), [(weighted, 1)]),
            ("l2 toward parameters", jaxreg.l2(0.3, toward=other), []),
        ]:
            ours = jitted("jaxreg", lambda p, ws: p.prox(ws, 1.0), jax.device_put(penalty), tree)
            for peer, _ in peers:
                assert_same(ours.call(), peer.call(), 1e-3)
            yield Comparison(f"The prox of {name}, {size}", ours, [(copy, 1 / 1.5), *peers])


def in_adam():
    for size, tree in trees():
        penalty = jaxreg.group_lasso(1e-3, group_axis=-1)
        ours = stepping("jaxreg", jaxreg.prox_adam(1e-3, penalty), tree)
        peer = stepping("optax.adamw", optax.adamw(1e-3), tree)
        conditions = _compiles_soon(ours, peer) if len(tree) > 10 else {}
        title = f"prox_adam with group lasso, {size}"
        yield Comparison(title, ours, [(peer, 1 / 2.5)], conditions=conditions)


def many_leaves():
    *_, (size, tree) = trees()
    ours = stepping("jaxreg", jaxreg.prox_adam(1e-3, jaxreg.l1(1e-4)), tree)
    peer = stepping("optax.adamw", optax.adamw(1e-3), tree)
    yield Comparison(
        f"prox_adam with L1, {size}", ours, [(peer, None)], conditions=_compiles_soon(ours, peer)
    )


def _compiles_soon(ours, peer):
    ratio = ours.compile_seconds / peer.compile_seconds
    return {f"compile time {ratio:.1f}x AdamW's, at most 2x": ratio <= 2}


def other_interfaces():
    small = [normal(30, 20), normal(20), normal(20, 7), normal(7)]
    ball = optax.projections.projection_l1_ball
    yield Comparison(
        "L1 ball, eager, 767 elements in 4 leaves",
        eager("jaxreg", lambda: jaxreg.l1_ball(9.0).prox(small, 1.0)),
        [(eager("optax", lambda: ball(small, 9.0)), None)],
    )
    tree, radii = [normal(300, 200), normal(200, 50)], jnp.geomspace(1, 5e4, 32)
    yield Comparison(
        "L1 ball, vmapped over 32 radii, 70k elements",
        jitted(
            "jaxreg", jax.vmap(lambda t, r: jaxreg.l1_ball(r).prox(t, 1.0), (None, 0)), tree, radii
        ),
        [(jitted("optax", jax.vmap(ball, (None, 0)), tree, radii), None)],
    )
    large = [normal(1500, 1400, seed=i) for i in range(4)]
    for (size, tree), (name, make) in itertools.product(
        {"767 parameters": small, "8M parameters": large}.items(),
        {
            "group_lasso": lambda n: jaxreg.group_lasso(1e-3, group_axis=0),
            "max_norm": lambda n: jaxreg.max_norm(1.0, group_axis=-1),
            "l1_ball": lambda n: jaxreg.l1_ball(0.1 * n),
            "top_k": lambda n: jaxreg.top_k(n // 10),
        }.items(),
    ):
        yield Comparison(
            f"prox_adam with {name}, {size}",
            stepping("jaxreg", jaxreg.prox_adam(1e-3, make(optax.tree.size(tree))), tree),
            [(stepping("optax.adamw", optax.adamw(1e-3), tree), None)],
        )


def in_training():
    """Groups that are dying make the search take more passes than those that are alive."""
    params, (train, _) = init_mlp(64, 256, 256, 10), digits()

    def fitting(name, optimizer):
        settings = {"key": 0, "steps": 500, "batch_size": 64}
        return jitted(
            name,
            lambda p, data: jaxreg.fit(classification_loss, p, optimizer, data, **settings).params,
            params,
            train,
        )

    peer = fitting("optax.adamw", optax.adamw(1e-2))
    for name, penalty in {
        "l1": jaxreg.l1(1e-4, where=jaxreg.weights),
        "group_lasso": jaxreg.group_lasso(1e-3, group_axis=-1),
        "max_norm": jaxreg.max_norm(1.0, group_axis=-1),
        "l1_ball": jaxreg.l1_ball(500.0, where=jaxreg.weights),
        "top_k": jaxreg.top_k(fraction=0.1, where=jaxreg.weights),
    }.items():
        ours = fitting("jaxreg", jaxreg.prox_adam(1e-2, penalty))
        yield Comparison(
            f"500 steps of fit on digits, MLP 64-256-256-10, {name}", ours, [(peer, None)]
        )


def _joined(tree):
    return jnp.concatenate([w.ravel() for w in tree])


ROWS = {
    "l1-ball": l1_ball,
    "top-k": top_k,
    "separable": separable,
    "separable-arrays": with_arrays,
    "prox-groups": in_adam,
    "prox-leaves": many_leaves,
    "prox-training": in_training,
    "prox-calls": other_interfaces,
}
