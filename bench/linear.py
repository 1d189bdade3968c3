"""Regularization paths against scikit-learn, celer, skglm and adelie, in float64."""

import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from sklearn import linear_model
from sklearn.decomposition import sparse_encode

from bench.harness import Comparison, Contender
from jaxreg import linear

GAP = 1e-4
SHAPES = [(10_000, 200), (5000, 1000), (200, 5000)]


def simulated(rows, features, correlation=0.5):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    for j in range(1, features):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    coef = np.zeros(features)
    coef[rng.choice(features, 20, replace=False)] = rng.normal(size=20)
    name = f"{rows:,} × {features:,}, correlation {correlation}"
    return problem(name, X, X @ coef + rng.normal(size=rows))


def problem(name, X, y):
    """Centred, so that the peers can skip the intercept. jaxreg still fits one."""
    X, y = np.ascontiguousarray(X - X.mean(0)), y - y.mean()
    depth = 1e-3 if len(X) > X.shape[1] else 1e-2
    return name, X, y, np.abs(y @ X).max() / len(y) * np.geomspace(1, depth, 100)


def riboflavin():
    if folder := os.environ.get("JAXREG_REFERENCE_DATA"):
        data = np.load(Path(folder) / "riboflavin/riboflavin.npz")
        yield problem("riboflavin, 71 × 4,088", data["X"] / data["X"].std(0), data["y"])


def worst_gap(X, y, strengths, coef):
    residuals = y - coef @ X.T
    shrink = np.minimum(1, strengths * len(y) / np.abs(residuals @ X).max(1))
    squares = np.sum(residuals**2, 1)
    primal = squares + 2 * len(y) * strengths * np.abs(coef).sum(1)
    return np.max(primal - 2 * shrink * (residuals @ y) + shrink**2 * squares) / (y @ y)


def first_call(name, call):
    """The compile column shows the whole first call."""
    jax.clear_caches()
    started = time.perf_counter()
    jax.block_until_ready(call())
    return Contender(name, call, time.perf_counter() - started)


def loosest(name, solve, gap_of):
    """A peer at the loosest of its tolerances that reaches the gap."""
    for tol in 10.0 ** -np.arange(2, 14, 0.5) / 2:
        if gap_of(solve(tol)) <= GAP:
            return Contender(f"{name}, tol {tol:.0e}", functools.partial(solve, tol))
    raise RuntimeError(f"{name} never reaches a gap of {GAP}")


def adelie(X, y, strengths):
    with tempfile.TemporaryDirectory() as folder:
        given, found = Path(folder) / "given.npz", Path(folder) / "found.npz"
        np.savez(given, X=X, y=y, strengths=strengths)
        worker = [os.environ["ADELIE_PYTHON"], Path(__file__).with_name("adelie_worker.py")]
        for tol in 10.0 ** -np.arange(9, 16):
            subprocess.run([*worker, given, str(tol), found], check=True)
            result = np.load(found)
            if worst_gap(X, y, strengths, result["coef"]) <= GAP:
                return Contender(f"adelie, tol {tol:.0e}", None, seconds=float(result["seconds"]))
    raise RuntimeError(f"adelie never reaches a gap of {GAP}")


def lasso_peers(X, y, strengths):
    import celer
    import skglm

    columns, gap_of = np.asfortranarray(X), functools.partial(worst_gap, X, y, strengths)

    def by_sklearn(tol):
        options = {"alphas": strengths, "tol": tol, "max_iter": 10**6, "copy_X": False}
        return linear_model.lasso_path(columns, y, **options)[1].T

    def by_celer(tol):
        return celer.celer_path(columns, y, "lasso", alphas=strengths, tol=tol, prune=True)[1].T

    def by_skglm(tol):
        model = skglm.Lasso(tol=tol, fit_intercept=False, max_iter=1000)
        return model.path(columns, y, strengths)[1].T

    solvers = {"scikit-learn": by_sklearn, "celer": by_celer, "skglm": by_skglm}
    peers = [loosest(name, solve, gap_of) for name, solve in solvers.items()]
    return peers + ([adelie(X, y, strengths)] if "ADELIE_PYTHON" in os.environ else [])


def compare_paths(name, X, y, strengths):
    ours = first_call("jaxreg", lambda: linear.lasso(X, y, strengths, tol=GAP))
    is_accurate = worst_gap(X, y, strengths, ours.call().coef) <= GAP
    peers = lasso_peers(X, y, strengths)
    targets = [1] * len(peers) if len(X) > X.shape[1] else [1] + [None] * (len(peers) - 1)
    default = Contender("jaxreg at its default tol", lambda: linear.lasso(X, y, strengths))
    others = [*zip(peers, targets, strict=True), (default, None)]
    return Comparison(f"lasso path, {name}", ours, others, conditions={"gap": is_accurate})


def lasso_paths():
    problems = [simulated(*shape) for shape in SHAPES]
    problems += [*riboflavin(), simulated(1000, 500, 0.99), simulated(200, 2000, 0.95)]
    return (compare_paths(*each) for each in problems)


def compare_leave_one_out(name, X, y, strengths):
    peer = linear_model.RidgeCV(strengths * (len(X) - 1))
    ours = first_call("jaxreg", lambda: linear.ridge_loo(X, y, strengths))
    agrees = np.isclose(ours.call().error.min(), -peer.fit(X, y).best_score_, rtol=1e-8)
    peers = [(Contender("RidgeCV", lambda: peer.fit(X, y)), 20 if len(X) > X.shape[1] else 2)]
    return Comparison(f"ridge leave-one-out, {name}", ours, peers, conditions={"agrees": agrees})


def compare_validation(name, X, y, strengths):
    ours = first_call("jaxreg", lambda: linear.lasso_cv(X, y, strengths, key=None, tol=GAP))

    def peer(jobs):
        # Its tolerance is relative to twice the objective at 0.
        model = linear_model.LassoCV(alphas=strengths, cv=10, tol=GAP / 2, n_jobs=jobs)
        model.set_params(max_iter=10**6)
        return Contender(f"LassoCV, n_jobs={jobs}", lambda: model.fit(X, y)), 2

    return Comparison(f"10-fold lasso, {name}", ours, [peer(1), peer(2)])


def compare_ridge(name, X, y, strengths):
    peer = linear_model.Ridge(0.1 * len(X))
    ours = first_call("jaxreg", lambda: linear.ridge(X, y, 0.1))
    agrees = np.allclose(ours.call().coef, peer.fit(X, y).coef_, rtol=1e-8)
    peers = [(Contender("Ridge", lambda: peer.fit(X, y)), None)]
    return Comparison(f"one ridge fit, {name}", ours, peers, conditions={"agrees": agrees})


def coding():
    rng = np.random.default_rng(0)
    dictionary, signals = rng.normal(size=(256, 64)) / 8, rng.normal(size=(2000, 64))
    # Its coordinate descent stops at twice our gap, and LARS is exact.
    for name, tol in (("lasso_cd", 2 * GAP), ("lasso_lars", None)):
        ours = functools.partial(linear.sparse_code, dictionary, signals, 1.0, tol=tol)
        peer = functools.partial(sparse_encode, signals, dictionary, algorithm=name, alpha=1)
        title = f"sparse coding, 2,000 signals, 256 atoms, tol {tol}"
        yield Comparison(title, first_call("jaxreg", ours), [(Contender(name, peer), None)])


ROWS = {
    "ridge": lambda: (compare_ridge(*simulated(*shape)) for shape in SHAPES),
    "ridge-loo": lambda: (compare_leave_one_out(*simulated(*shape)) for shape in SHAPES),
    "lasso": lasso_paths,
    "lasso-cv": lambda: (compare_validation(*simulated(*shape)) for shape in SHAPES),
    "coding": coding,
}
